-- Each defect that the run at $position showed, or that stood before it.
-- History 0 has the states before that run, and history 1 those after it.
WITH overall AS MATERIALIZED (
    SELECT name, min(first) AS first, max(last) AS last, bool_or(history = 0) AS was_known
    FROM known GROUP BY name
), stood AS MATERIALIZED (
    SELECT name, test_key, lines, suppressed, line_count, if(formerly IS NULL, fingerprint, '') AS origin
    FROM known WHERE history = 0 AND standing
), latest AS MATERIALIZED (
    SELECT name, test_key, of_one_test, lines, suppressed, line_count, tool, kind, severity, function, file, line
    FROM known SEMI JOIN overall USING (name, last) WHERE history = 1
), before AS (
    -- Several fingerprints of version 1 may have become one.
    SELECT name, bool_and(suppressed) AS was_suppressed, bool_and(had_lines) AS had_lines,
           greatest(sum(line_count) FILTER (origin <> ''), max(line_count))::INTEGER AS lines_before
    FROM (SELECT name, origin, bool_and(suppressed) AS suppressed, count(lines) = count(*) AS had_lines,
                 max(line_count) AS line_count FROM stood GROUP BY ALL)
    GROUP BY name
), further AS (
    -- Code that only moved shows at its new line in a test that showed it before.
    SELECT name, list(line ORDER BY line) AS further_lines,
           list(line ORDER BY line) FILTER (NOT moved) AS lines_of_other_tests
    FROM (SELECT name, line, bool_or((name, test_key) IN (SELECT (name, test_key) FROM stood)) AS moved
          FROM (SELECT name, test_key, unnest(lines) AS line FROM latest)
          ANTI JOIN (SELECT name, unnest(lines) AS line FROM stood) USING (name, line)
          GROUP BY name, line)
    GROUP BY name
), now AS (
    SELECT name, count(DISTINCT test_key) FILTER (of_one_test) AS tests, bool_and(suppressed) AS suppressed,
           max(line_count) AS line_count, min(tool) AS tool,
           unnest(any_value({kind: kind, severity: severity, function: function, file: file, line: line}))
    FROM latest GROUP BY name
), lacking AS (
    SELECT name, list_sort(list(DISTINCT reason))[:3] AS reasons FROM (
        SELECT name, if(of_one_test, 'a test that showed it', 'the suite that showed it') AS what,
               CASE WHEN not_launched = $position
                        THEN what || ' ran, but ' || launch || ' was not launched and checked'
                    WHEN quiet > 0
                        THEN format('it showed in {:.0f}% of its runs, and has been quiet in {} of the {}'
                                    || ' that it takes to count as fixed', 100 * rate, quiet, needed)
                    WHEN listed < $position THEN what || ' was not in this run'
                    ELSE what || ' was not fully checked' || if(gpu = '', '', ' on ' || gpu)
               END AS reason
        FROM known SEMI JOIN (FROM overall WHERE last < $position) USING (name)
        WHERE history = 1 AND standing)
    GROUP BY name
)
SELECT name,
       CASE WHEN NOT (shows AND stood) THEN NULL
            WHEN had_lines AND lines_of_other_tests IS NOT NULL THEN lines_of_other_tests
            WHEN line_count > lines_before THEN coalesce(further_lines, [])
       END AS new_lines,
       CASE WHEN NOT shows THEN if(reasons IS NULL, 'fixed', 'not-checked')
            WHEN NOT was_known OR new_lines IS NOT NULL THEN 'new'
            WHEN NOT stood OR (was_suppressed AND NOT suppressed) THEN 'reopened'
            ELSE 'persisting'
       END AS status,
       first, last, array_to_string(reasons, '; ') AS reason,
       tool, kind, severity, function, file, line, tests, if(shows, suppressed, was_suppressed)
FROM (SELECT *, last = $position AS shows, lines_before IS NOT NULL AS stood
      FROM overall LEFT JOIN before USING (name))
JOIN now USING (name) LEFT JOIN further USING (name) LEFT JOIN lacking USING (name)
WHERE shows OR stood
