-- The compiled kernels that no test launched in the last full run with coverage.
-- $limit = 100
SELECT kernel, file, line, libraries
FROM kernel_coverage
WHERE run_id = (SELECT max(run_id) FROM runs
                WHERE coverage AND filter IS NULL AND status = 'finished')
GROUP BY ALL HAVING bool_and(state = 'not-launched')
ORDER BY file, line, kernel LIMIT $limit::INTEGER;
