-- The files with the most defects in recent runs.
-- $runs = 30
-- $limit = 20
SELECT file, count(DISTINCT fingerprint) AS defects,
       count(DISTINCT test_key) FILTER (test IS NOT NULL) AS tests,
       list_sort(list(DISTINCT kind)) AS kinds
FROM findings
WHERE file IS NOT NULL AND suppressed_by IS NULL
  AND run_id IN (SELECT run_id FROM main_runs ORDER BY run_id DESC LIMIT $runs::INTEGER)
GROUP BY file ORDER BY defects DESC, tests DESC, file LIMIT $limit::INTEGER;
