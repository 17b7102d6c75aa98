-- Defects seen on one GPU model or sanitizer release, though their tests were checked on others.
-- $runs = 30
WITH recent AS (
    SELECT run_id FROM main_runs ORDER BY run_id DESC LIMIT $runs::INTEGER
), seen AS MATERIALIZED (
    SELECT DISTINCT fingerprint, kind, function, test_key, run_id
    FROM findings SEMI JOIN recent USING (run_id)
), platforms AS MATERIALIZED (
    UNPIVOT (
        SELECT run_id, test_key, conclusive, gpu_name, sanitizer_version
        FROM results
        WHERE run_id >= (SELECT min(run_id) FROM recent) AND test_key IN (SELECT test_key FROM seen)
    ) ON gpu_name, sanitizer_version INTO NAME aspect VALUE platform
), confined AS (
    SELECT fingerprint, aspect, min(kind) AS kind, min(function) AS function, min(platform) AS only_on
    FROM seen JOIN platforms USING (run_id, test_key)
    GROUP BY ALL HAVING min(platform) = max(platform)
)
SELECT fingerprint, kind, function, aspect, only_on, list_sort(list(DISTINCT platform)) AS not_on
FROM confined
JOIN (SELECT DISTINCT fingerprint, test_key FROM seen) USING (fingerprint)
JOIN (SELECT DISTINCT test_key, aspect, platform FROM platforms WHERE conclusive) USING (test_key, aspect)
WHERE platform <> only_on
GROUP BY ALL ORDER BY aspect, only_on, fingerprint;
