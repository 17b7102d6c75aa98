-- What the runs in `positions` showed and checked of each state, whether that is known or new.
WITH untested AS (
    SELECT test_key, tool, suite FROM states WHERE NOT of_one_test
    UNION SELECT test_key, tool, suite FROM findings WHERE test IS NULL
), checks AS MATERIALIZED (
    SELECT test_key, bit, coalesce(gpu_name, '') AS gpu, conclusive,
           -- A digest of all that evidence.py compares to tell whether checks were narrower.
           hash(sanitizer_args, needs_pools, expected, settings) AS way
    FROM results JOIN positions USING (run_id)
    WHERE test_key IN (SELECT test_key FROM states UNION ALL SELECT test_key FROM findings)
    UNION ALL
    -- A finding of no single test is checked by a run in which its suite is whole.
    SELECT test_key, bit, gpu, list_contains(whole_suites, test_key), NULL
    FROM (SELECT DISTINCT untested.test_key, run_id, coalesce(gpu_name, '') AS gpu
          FROM results JOIN untested USING (tool, suite))
    JOIN positions USING (run_id)
), sightings AS MATERIALIZED (
    SELECT fingerprint, test_key, coalesce(gpu, '') AS gpu,
           bit_or(bit) AS shown_bits, max(bit) AS bit
    FROM findings JOIN positions USING (run_id)
    LEFT JOIN (SELECT test_key, bit, any_value(gpu) AS gpu FROM checks GROUP BY ALL HAVING count(*) = 1)
        USING (test_key, bit)
    GROUP BY 1, 2, 3
), last_rows AS MATERIALIZED (
    SELECT fingerprint, test_key, bit, tool, suite, test IS NOT NULL AS of_one_test,
           suppressed_by IS NOT NULL AS suppressed, kind, severity, function, kernel, file, line
    FROM findings JOIN positions USING (run_id) SEMI JOIN sightings USING (fingerprint, bit)
), in_tests AS (
    SELECT fingerprint, test_key, bit, any_value(tool) AS tool, any_value(suite) AS suite,
           any_value(of_one_test) AS of_one_test, bool_and(suppressed) AS suppressed,
           coalesce(min(kernel), min(function) FILTER (kind = 'race')) AS launch,
           count(kernel) > 0 AS names_kernel, list(line) FILTER (line IS NOT NULL) AS lines
    FROM last_rows GROUP BY ALL
), places AS (
    SELECT fingerprint, bit, count(*)::INTEGER AS line_count,
           unnest(arg_min({kind: kind, severity: severity, function: function, kernel: kernel,
                           file: file, line: line}, (line, file)))
    FROM (SELECT fingerprint, bit, file, line, min(kind) AS kind, min(severity) AS severity,
                 min(function) AS function, min(kernel) AS kernel FROM last_rows GROUP BY ALL)
    GROUP BY fingerprint, bit
), together AS (
    SELECT *, 0 AS shown_bits FROM states ANTI JOIN sightings USING (fingerprint, test_key, gpu)
    UNION ALL BY NAME
    SELECT * EXCLUDE (bit)
    -- The states are joined first, while the rows are still narrow.
    FROM sightings
    LEFT JOIN (SELECT fingerprint, test_key, gpu, first, last, shown, missed, quiet, listed,
                      last_unfiltered, rejected, objection, way FROM states) USING (fingerprint, test_key, gpu)
    JOIN in_tests USING (fingerprint, test_key, bit) JOIN places USING (fingerprint, bit)
    JOIN (SELECT bit, build FROM positions) USING (bit)
)
SELECT together.*, coalesce(listed_bits, 0) AS listed_bits,
       -- If it is not known which GPU showed a defect, a check on any will do.
       coalesce(if(gpu = '', on_any, on_own), 0) & ~shown_bits AS quiet_bits,
       -- The one way in which these runs checked its test. A killed run may lack the result.
       if(shown_bits & ~listed_bits = 0, only_way, NULL) AS way_in_step
FROM together
LEFT JOIN (SELECT test_key, bit_or(bit) AS listed_bits, bit_or(bit) FILTER (conclusive) AS on_any,
                  if(min(way) = max(way), min(way), NULL) AS only_way
           FROM checks GROUP BY ALL) USING (test_key)
LEFT JOIN (SELECT test_key, gpu, bit_or(bit) AS on_own FROM checks WHERE conclusive GROUP BY ALL)
    USING (test_key, gpu)
