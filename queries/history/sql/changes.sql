-- Each defect that the run at $position showed, or that was unfixed before it.
-- History 0 has the states before that run, and history 1 those after it.
-- $run is its id, and $previous that of the run before it.
WITH overall AS MATERIALIZED (
    SELECT fingerprint, min(first) AS first, max(last) AS last, bool_or(history = 0) AS was_known
    FROM known GROUP BY fingerprint
), unfixed_before AS MATERIALIZED (
    -- A defect that was closed before this run is reopened by it, and otherwise is listed once more.
    SELECT fingerprint, test_key, lines, suppressed, line_count FROM known JOIN overall USING (fingerprint)
    WHERE history = 0 AND unproven
      AND coalesce(closure >= if(overall.last = $position, $run, $previous), true)
), closed AS (
    SELECT fingerprint, max(closure) AS closure FROM known WHERE history = 1 AND unproven GROUP BY ALL
), latest AS MATERIALIZED (
    SELECT fingerprint, test_key, of_one_test, lines, suppressed, line_count, tool, kind, severity, function, file, line
    FROM known SEMI JOIN overall USING (fingerprint, last) WHERE history = 1
), before AS (
    SELECT fingerprint, bool_and(suppressed) AS was_suppressed, count(lines) = count(*) AS had_lines,
           max(line_count) AS lines_before
    FROM unfixed_before GROUP BY fingerprint
), further AS (
    -- Code that only moved shows at its new line in a test that showed it before.
    SELECT fingerprint, list(line ORDER BY line) AS further_lines,
           list(line ORDER BY line) FILTER (NOT moved) AS lines_of_other_tests
    FROM (SELECT fingerprint, line, bool_or((fingerprint, test_key) IN (SELECT (fingerprint, test_key) FROM unfixed_before)) AS moved
          FROM (SELECT fingerprint, test_key, unnest(lines) AS line FROM latest)
          ANTI JOIN (SELECT fingerprint, unnest(lines) AS line FROM unfixed_before) USING (fingerprint, line)
          GROUP BY fingerprint, line)
    GROUP BY fingerprint
), now AS (
    SELECT fingerprint, count(DISTINCT test_key) FILTER (of_one_test) AS tests, bool_and(suppressed) AS suppressed,
           max(line_count) AS line_count, min(tool) AS tool,
           unnest(any_value({kind: kind, severity: severity, function: function, file: file, line: line}))
    FROM latest GROUP BY fingerprint
), lacking AS (
    SELECT fingerprint, list_sort(list(DISTINCT reason))[:3] AS reasons FROM (
        SELECT fingerprint, if(of_one_test, 'a test that showed it', 'the suite that showed it') AS what,
               CASE WHEN rejected = $position THEN what || ' ran, but ' || objection
                    WHEN quiet > 0
                        THEN format('it showed in {:.0f}% of its runs, and has been quiet in {} of the {}'
                                    || ' that it takes to count as fixed', 100 * rate, quiet, needed)
                    WHEN listed < $position THEN what || ' was not in this run'
                    ELSE what || ' had no result that can show a fix' || if(gpu = '', '', ' on ' || gpu)
               END AS reason
        FROM known SEMI JOIN (FROM overall WHERE last < $position) USING (fingerprint)
        WHERE history = 1 AND unfixed)
    GROUP BY fingerprint
)
SELECT fingerprint,
       CASE WHEN NOT (shows AND was_unfixed) THEN NULL
            WHEN had_lines AND lines_of_other_tests IS NOT NULL THEN lines_of_other_tests
            WHEN line_count > lines_before THEN coalesce(further_lines, [])
       END AS new_lines,
       CASE WHEN NOT shows AND reasons IS NOT NULL THEN 'not-checked'
            WHEN NOT shows THEN if(closure IS NULL, 'fixed', 'closed')
            WHEN NOT was_known OR new_lines IS NOT NULL THEN 'new'
            WHEN NOT was_unfixed OR (was_suppressed AND NOT suppressed) THEN 'reopened'
            ELSE 'persisting'
       END AS status,
       first, last, array_to_string(reasons, '; ') AS reason, closure,
       tool, kind, severity, function, file, line, tests, if(shows, suppressed, was_suppressed)
FROM (SELECT *, last = $position AS shows, lines_before IS NOT NULL AS was_unfixed
      FROM overall LEFT JOIN before USING (fingerprint))
JOIN now USING (fingerprint) LEFT JOIN further USING (fingerprint) LEFT JOIN lacking USING (fingerprint)
LEFT JOIN closed USING (fingerprint)
WHERE shows OR was_unfixed
