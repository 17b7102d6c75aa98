-- Defects in each run of the main branches, or of one branch, and how many were new to that branch.
-- $runs = 30
-- $branch =
WITH chosen AS (
    FROM main_runs WHERE $branch = '' UNION ALL FROM runs WHERE git_branch = $branch
), counted AS (
    SELECT run_id, active, run_id = min(run_id) OVER (PARTITION BY git_branch, fingerprint) AS is_first
    FROM (SELECT run_id, git_branch, fingerprint, bool_or(suppressed_by IS NULL) AS active
          FROM findings JOIN chosen USING (run_id) GROUP BY ALL)
)
SELECT run_id, started_at, label, status, count(*) FILTER (active) AS defects,
       count(*) FILTER (active AND is_first) AS first_seen, count(*) FILTER (NOT active) AS suppressed,
       git_branch
FROM (FROM chosen ORDER BY run_id DESC LIMIT $runs::INTEGER) LEFT JOIN counted USING (run_id)
GROUP BY ALL ORDER BY run_id;
