-- A kernel that several of the project's files hold is one kernel if it has one definition.
CREATE VIEW kernel_coverage AS
WITH compiled AS NOT MATERIALIZED (
    SELECT *, hash(file, line, CASE WHEN file IS NULL THEN digest END) AS definition
    FROM kernels WHERE library IS NOT NULL
), loaded AS (
    SELECT DISTINCT run_id, kernel_key, definition, hash(unnest(suites)) AS suite FROM compiled
), launched AS (
    SELECT run_id, tool, kernel_key, definition, count(*) FILTER (in_test) AS tests,
           max(CASE WHEN count = 0 THEN 1 WHEN checked THEN 3 ELSE 2 END) AS level
    FROM (SELECT run_id, tool, hash(suite) AS suite, test IS NOT NULL AS in_test, checked,
                 unnest(kernel_keys) AS kernel_key, unnest(counts) AS count
          FROM launch_lists)
    LEFT JOIN loaded USING (run_id, suite, kernel_key)
    GROUP BY ALL
), levels AS (
    SELECT run_id, tool, kernel, function, libraries, file, line, tests, level
    FROM (SELECT run_id, kernel_key, definition, kernel, function, file, line,
                 list_sort(list(DISTINCT library)) AS libraries
          FROM compiled GROUP BY ALL)
    JOIN (SELECT DISTINCT run_id, tool FROM launch_lists) USING (run_id)
    LEFT JOIN launched USING (run_id, tool, kernel_key, definition)
    UNION ALL
    SELECT run_id, tool, kernel, function, [], NULL, NULL, tests, level
    FROM launched JOIN (FROM kernels WHERE library IS NULL) USING (run_id, kernel_key)
    WHERE definition IS NULL
)
SELECT run_id, tool, kernel, function, libraries, file, line,
       ['not-launched', 'excluded', 'unchecked', 'checked'][coalesce(level, 0) + 1] AS state,
       coalesce(tests, 0) AS tests
FROM levels;
