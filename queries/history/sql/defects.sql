-- Each defect over all histories, whose runs are in $runs.
WITH history_runs AS MATERIALIZED (
    SELECT unnest(from_json($runs, '[{"history": "INTEGER", "position": "INTEGER", "run_id": "VARCHAR",
                                      "started_at": "TIMESTAMP", "git_commit": "VARCHAR"}]'), recursive := true)
), in_history AS MATERIALIZED (
    SELECT history, fingerprint, min(first) AS first, max(last) AS last,
           bool_or(unfixed) AS is_unfixed, bool_or(unfixed AND NOT suppressed) AS is_open,
           max(closure) FILTER (unproven) AS closure
    FROM known GROUP BY ALL
), overall AS (
    SELECT fingerprint, bool_or(is_unfixed) AS is_unfixed, bool_or(is_open) AS is_open,
           if(bool_or(is_unfixed), NULL, max(closure)) AS closed_after,
           min(began.run_id) AS first_run, arg_min(began.started_at, began.run_id) AS first_seen,
           unnest(arg_max({history: h.history, position: last}, ended.run_id))
    FROM in_history h
    JOIN history_runs began ON (began.history, began.position) = (h.history, first)
    JOIN history_runs ended ON (ended.history, ended.position) = (h.history, last)
    GROUP BY fingerprint
), at_last AS (
    SELECT fingerprint, count(DISTINCT test_key) FILTER (of_one_test AND last = position) AS tests,
           max(rate) FILTER (last = position) AS seen_rate,
           -- The first run after its last sighting in which one of its tests was complete, and did not end early.
           min(first_quiet) FILTER (first_quiet > position AND NOT is_unfixed AND closed_after IS NULL) AS fix,
           min(tool) FILTER (last = position) AS tool,
           unnest(any_value({kind: kind, severity: severity, function: function, kernel: kernel, file: file,
                             line: line}) FILTER (last = position))
    FROM known JOIN overall USING (history, fingerprint) GROUP BY fingerprint
)
SELECT fingerprint,
       CASE WHEN is_open THEN 'open' WHEN is_unfixed THEN 'suppressed'
            WHEN closed_after IS NOT NULL THEN 'closed' ELSE 'fixed' END AS status,
       tool, kind, severity, function, kernel, file, line, tests, first_seen, ended.started_at AS last_seen,
       first_run, ended.run_id AS last_run, fixed.run_id AS fixed_run, fixed.started_at AS fixed_at,
       ended.git_commit || '..' || fixed.git_commit AS fixed_in, seen_rate,
       NULL AS closed_reason,  -- It is in the file of the closure.
       closed_after
FROM overall JOIN at_last USING (fingerprint) JOIN history_runs ended USING (history, position)
LEFT JOIN history_runs fixed ON (fixed.history, fixed.position) = (overall.history, fix)
