-- The tests that went unchecked most often in recent runs, and why.
-- $runs = 7
-- $limit = 50
SELECT tool, suite, test, count(*) AS runs, max(run_id) AS last_run, arg_max(reason, run_id) AS reason
FROM results
WHERE NOT checked AND run_id IN (SELECT run_id FROM main_runs ORDER BY run_id DESC LIMIT $runs::INTEGER)
GROUP BY ALL ORDER BY runs DESC, tool, suite, test LIMIT $limit::INTEGER;
