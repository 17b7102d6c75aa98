-- The kernels that each tool checked in recent runs of a main branch with coverage.
-- $runs = 10
WITH counted AS (
    SELECT run_id, label, tool, count(*) FILTER (state = 'checked') AS checked,
           count(*) AS kernels,
           count(DISTINCT function) FILTER (state = 'checked') AS checked_folded,
           count(DISTINCT function) AS kernels_folded
    FROM kernel_coverage
    JOIN (FROM main_runs WHERE coverage AND filter IS NULL AND status = 'finished'
          ORDER BY run_id DESC LIMIT $runs::INTEGER) USING (run_id)
    GROUP BY ALL
)
SELECT *, checked - lag(checked) OVER (PARTITION BY label, tool ORDER BY run_id) AS change
FROM counted ORDER BY run_id DESC, tool;
