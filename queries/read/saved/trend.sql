-- Defects in each run of the main branches, or of one branch, and how many were new to that branch.
-- $runs = 30
-- $branch =
WITH chosen AS (
    FROM main_runs WHERE $branch = '' UNION ALL FROM runs WHERE git_branch = $branch
), seen AS MATERIALIZED (
    SELECT run_id, git_branch, fingerprint, min(fingerprint_v1) AS formerly,
           bool_or(suppressed_by IS NULL) AS active
    FROM findings JOIN chosen USING (run_id) GROUP BY ALL
), firsts AS (
    SELECT git_branch, fingerprint, min(run_id) AS first_run FROM seen GROUP BY ALL
), counted AS (
    SELECT run_id, active, run_id = least(own.first_run, old.first_run) AS is_first
    FROM seen
    JOIN firsts own ON own.git_branch IS NOT DISTINCT FROM seen.git_branch AND own.fingerprint = seen.fingerprint
    LEFT JOIN firsts old ON old.git_branch IS NOT DISTINCT FROM seen.git_branch AND old.fingerprint = formerly
)
SELECT run_id, started_at, label, status, count(*) FILTER (active) AS defects,
       count(*) FILTER (active AND is_first) AS first_seen, count(*) FILTER (NOT active) AS suppressed,
       git_branch
FROM (FROM chosen ORDER BY run_id DESC LIMIT $runs::INTEGER) LEFT JOIN counted USING (run_id)
GROUP BY ALL ORDER BY run_id;
