-- A test is `clean` even if only another test of its process called CUDA. Only a finding of its
-- own, or a process of its own, shows that the test itself did.
CREATE VIEW earlier AS
SELECT *, (verdict = 'findings' AND (complete OR faulted))
          OR list_bool_or([each.alone AND each.used_cuda FOR each IN tries IF each.outcome = 'passed'])
              AS called_cuda_itself
FROM results JOIN referred USING (run_id, tool);

-- Each result of the baseline whose test is now checked less, or with other flags.
CREATE TABLE losses AS
WITH now AS NOT MATERIALIZED (
    FROM tests JOIN checkings USING (id)
), paired AS (
    SELECT earlier.tool, earlier.suite, earlier.test, binding,
           now.flags, earlier.sanitizer_args AS earlier_flags,
           coalesce(now.skip_accepted, file.skip_accepted) AS skip_accepted,
           CASE WHEN coalesce(now.verdict, file.verdict) = 'skipped' THEN 'newly-skipped'
                -- What never ran may have been the stand-in for a file that could not be listed.
                WHEN now.test IS NULL
                    THEN if(same_tests AND earlier.outcome <> 'not-run', 'tests-gone', NULL)
                WHEN now.verdict = 'no-cuda' AND earlier.called_cuda_itself
                    THEN 'newly-without-cuda'
                WHEN now.in_doubt AND earlier.conclusive THEN 'newly-incomplete'
                WHEN now.pools_kept AND NOT earlier.pools_kept THEN 'newly-pooled'
           END AS kind,
           if(kind IN ('newly-skipped', 'newly-incomplete'),
              coalesce(now.reason, file.reason, 'no reason given'), '') AS reason
    FROM (FROM earlier SEMI JOIN checkings USING (tool, suite) WHERE verdict <> 'skipped') AS earlier
    LEFT JOIN now
        ON now.tool = earlier.tool AND now.suite = earlier.suite AND now.test = earlier.test
    -- A file that skips as it is imported is listed in place of its tests.
    LEFT JOIN (FROM now WHERE verdict = 'skipped') AS file
        ON file.tool = earlier.tool AND file.suite = earlier.suite
        AND file.test = split_part(earlier.test, '::', 1)
)
FROM paired WHERE kind IS NOT NULL OR flags <> earlier_flags;
