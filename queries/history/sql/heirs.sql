-- What first shows in place of a fingerprint of version 1, in its test, takes over its past.
CREATE OR REPLACE TABLE heirs AS
SELECT fingerprint_v1 AS old, test_key, fingerprint AS heir, min(bit) AS since
FROM findings JOIN positions USING (run_id)
WHERE fingerprint_v1 <> fingerprint AND fingerprint_v1 IN (
    SELECT fingerprint FROM states WHERE formerly IS NULL
    UNION SELECT fingerprint FROM findings WHERE fingerprint_v1 IS NULL)
GROUP BY old, test_key, heir
QUALIFY since = min(since) OVER (PARTITION BY old, test_key)
