-- The tests that took longest, on average, in recent runs.
-- $runs = 7
-- $limit = 20
SELECT tool, suite, test, round(avg(duration_s), 3) AS mean_s, round(max(duration_s), 3) AS max_s,
       count(*) AS runs
FROM results
WHERE duration_s IS NOT NULL AND run_id IN (SELECT run_id FROM main_runs ORDER BY run_id DESC LIMIT $runs::INTEGER)
GROUP BY ALL ORDER BY mean_s DESC, tool, suite, test LIMIT $limit::INTEGER;
