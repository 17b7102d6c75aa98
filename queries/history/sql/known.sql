-- The kept states, each under the name of its defect and with whether it still stands.
WITH heirs AS MATERIALIZED (
    SELECT formerly AS old, fingerprint AS heir, test_key,
           first = min(first) OVER (PARTITION BY formerly, history) AS came_first
    FROM kept WHERE formerly IN (SELECT fingerprint FROM kept WHERE formerly IS NULL)
), named AS (
    -- A fingerprint of version 1 counts as those that replaced it: in its test, or else first.
    SELECT kept.*, coalesce(in_test.heir, elsewhere.heir, fingerprint) AS name
    FROM kept
    LEFT JOIN (SELECT DISTINCT old, test_key, heir FROM heirs) in_test
        ON in_test.old = if(formerly IS NULL, fingerprint, NULL) AND in_test.test_key = kept.test_key
    LEFT JOIN (SELECT DISTINCT old, heir FROM heirs WHERE came_first) elsewhere
        ON elsewhere.old = if(formerly IS NULL AND in_test.heir IS NULL, fingerprint, NULL)
)
SELECT *, seen_rate(shown, missed, quiet_unchanged) AS rate, quiet_needed(rate) AS needed,
       -- A test that is gone, while the defect shows in another of its suite, was renamed.
       quiet < needed AND greatest(listed, last) >= last_in_suite AS standing
FROM named JOIN (SELECT history, name, tool, suite, max(last_unfiltered) AS last_in_suite
                 FROM named GROUP BY ALL) USING (history, name, tool, suite)
