-- A run stores one row of lists for each test, which takes a fraction of the time and the space.
CREATE VIEW launches AS
WITH listed AS NOT MATERIALIZED (
    SELECT run_id, tool, suite, test, test_key, checked, unnest(kernel_keys) AS kernel_key,
           unnest(counts) AS count, coalesce(unnest(excluded), 0) AS excluded
    FROM launch_lists
), folded AS (
    FROM listed WHERE test IS NOT NULL
    UNION ALL
    -- Each process adds its own launches from outside the tests.
    SELECT run_id, tool, suite, test, test_key, bool_or(checked AND count > 0), kernel_key,
           sum(count)::BIGINT, sum(excluded)::BIGINT
    FROM listed WHERE test IS NULL GROUP BY ALL
)
SELECT run_id, tool, suite, test, kernel, function, count, excluded,
       checked AND count > 0 AS checked, test_key, kernel_key
FROM folded
JOIN (SELECT run_id, kernel_key, kernel, function FROM kernels WHERE library IS NULL)
    USING (run_id, kernel_key);
