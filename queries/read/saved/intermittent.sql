-- Defects that come and go: between two sightings, their test was complete, did not end early, and lacked them.
-- $runs = 30
-- $limit = 20
WITH recent AS (
    SELECT run_id FROM main_runs ORDER BY run_id DESC LIMIT $runs::INTEGER
), seen AS MATERIALIZED (
    SELECT DISTINCT fingerprint, test_key, run_id FROM findings SEMI JOIN recent USING (run_id)
), spans AS MATERIALIZED (
    SELECT fingerprint, test_key, min(run_id) AS first_run, max(run_id) AS last_run, count(*) AS seen_in
    FROM seen GROUP BY ALL
), misses AS (
    SELECT fingerprint, test_key, seen_in, count(*) AS missed_in
    FROM (FROM results WHERE run_id >= (SELECT min(run_id) FROM recent)) JOIN spans USING (test_key)
    ANTI JOIN seen USING (fingerprint, test_key, run_id)
    WHERE run_id > first_run AND run_id < last_run AND conclusive
    GROUP BY ALL ORDER BY missed_in DESC, fingerprint, test_key LIMIT $limit::INTEGER
)
SELECT fingerprint, any_value(kind) AS kind, any_value(function) AS function, suite, test,
       seen_in, missed_in
FROM misses JOIN findings USING (fingerprint, test_key)
GROUP BY ALL ORDER BY missed_in DESC, fingerprint, test;
