-- Defects in each run, and how many had never been seen before.
-- $runs = 30
WITH seen AS (
    SELECT run_id, fingerprint, bool_or(suppressed_by IS NULL) AS active,
           run_id = min(run_id) OVER (PARTITION BY fingerprint) AS is_first
    FROM findings GROUP BY run_id, fingerprint
)
SELECT run_id, started_at, label, status, count(*) FILTER (active) AS defects,
       count(*) FILTER (active AND is_first) AS first_seen, count(*) FILTER (NOT active) AS suppressed
FROM (FROM runs ORDER BY run_id DESC LIMIT $runs::INTEGER) LEFT JOIN seen USING (run_id)
GROUP BY ALL ORDER BY run_id;
