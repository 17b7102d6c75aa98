-- The tests that launched a kernel in the last full run with coverage.
-- $kernel = *
-- $limit = 100
SELECT kernel, suite, test, max(count + excluded) AS launches,
       list_sort(list(tool) FILTER (checked)) AS checked_under
FROM launches
WHERE run_id = (SELECT max(run_id) FROM runs
                WHERE coverage AND filter IS NULL AND status = 'finished')
  AND (function GLOB $kernel OR kernel = $kernel)
GROUP BY ALL ORDER BY kernel, suite, test LIMIT $limit::INTEGER;
