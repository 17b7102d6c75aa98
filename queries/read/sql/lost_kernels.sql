-- The kernels that the baseline launched in tests whose launches are known now, and that no test launched.
WITH launched_before AS (
    SELECT run_id, tool, unnest(kernel_keys) AS kernel_key, unnest(counts) AS count
    FROM launch_lists JOIN referred USING (run_id, tool)
    WHERE test_key IN (FROM recorded)
       OR ($records_all AND list_contains($tools, tool) AND list_contains($suites, suite))
), lost AS (
    SELECT DISTINCT run_id, kernel_key
    FROM launched_before ANTI JOIN launched USING (tool, kernel_key) WHERE count > 0
)
SELECT any_value(function) FROM lost JOIN kernels USING (run_id, kernel_key)
GROUP BY kernel_key ORDER BY 1
