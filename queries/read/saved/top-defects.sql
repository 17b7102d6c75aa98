-- The defects that the most tests hit in recent runs.
-- $runs = 30
-- $limit = 20
SELECT fingerprint, any_value(kind) AS kind, arg_max(function, run_id) AS function,
       arg_max(file, (run_id, line)) AS file, arg_max(line, (run_id, line)) AS line,
       count(DISTINCT test_key) FILTER (test IS NOT NULL) AS tests, count(DISTINCT run_id) AS runs
FROM findings
WHERE suppressed_by IS NULL AND run_id IN (SELECT run_id FROM main_runs ORDER BY run_id DESC LIMIT $runs::INTEGER)
GROUP BY fingerprint ORDER BY tests DESC, runs DESC, fingerprint LIMIT $limit::INTEGER;
