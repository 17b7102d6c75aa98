-- The tests that launched no kernel in the last full run with coverage, the slowest first.
-- $limit = 100
SELECT suite, test, round(sum(duration_s), 3) AS seconds
FROM results JOIN launch_lists USING (run_id, tool, suite, test)
WHERE run_id = (SELECT max(run_id) FROM runs
                WHERE coverage AND filter IS NULL AND status = 'finished')
  AND verdict <> 'skipped'
GROUP BY ALL HAVING max(len(kernel_keys)) = 0 AND bool_or(launch_lists.complete)
ORDER BY seconds DESC, suite, test LIMIT $limit::INTEGER;
