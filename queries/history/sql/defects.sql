-- Each defect over all histories, whose runs are in $runs.
WITH history_runs AS MATERIALIZED (
    SELECT unnest(from_json($runs, '[{"history": "INTEGER", "position": "INTEGER", "run_id": "VARCHAR",
                                      "started_at": "TIMESTAMP", "git_commit": "VARCHAR"}]'), recursive := true)
), in_history AS MATERIALIZED (
    SELECT history, name, min(first) AS first, max(last) AS last, min(formerly) AS fingerprint_v1,
           bool_or(standing) AS stands, bool_or(standing AND NOT suppressed) AS is_open
    FROM known GROUP BY ALL
), overall AS (
    SELECT name, bool_or(stands) AS stands, bool_or(is_open) AS is_open, min(fingerprint_v1) AS fingerprint_v1,
           min(began.run_id) AS first_run, arg_min(began.started_at, began.run_id) AS first_seen,
           unnest(arg_max({history: h.history, position: last}, ended.run_id))
    FROM in_history h
    JOIN history_runs began ON (began.history, began.position) = (h.history, first)
    JOIN history_runs ended ON (ended.history, ended.position) = (h.history, last)
    GROUP BY name
), at_last AS (
    SELECT name, count(DISTINCT test_key) FILTER (of_one_test AND last = position) AS tests,
           max(rate) FILTER (last = position) AS seen_rate,
           -- The first run after its last showing that fully checked one of its tests.
           min(first_quiet) FILTER (first_quiet > position AND NOT stands) AS fix,
           min(tool) FILTER (last = position) AS tool,
           unnest(any_value({kind: kind, severity: severity, function: function, kernel: kernel, file: file,
                             line: line}) FILTER (last = position))
    FROM known JOIN overall USING (history, name) GROUP BY name
)
SELECT name AS fingerprint, CASE WHEN is_open THEN 'open' WHEN stands THEN 'suppressed' ELSE 'fixed' END AS status,
       tool, kind, severity, function, kernel, file, line, tests, first_seen, ended.started_at AS last_seen,
       first_run, ended.run_id AS last_run, fixed.run_id AS fixed_run, fixed.started_at AS fixed_at,
       ended.git_commit || '..' || fixed.git_commit AS fixed_in, seen_rate, fingerprint_v1
FROM overall JOIN at_last USING (name) JOIN history_runs ended USING (history, position)
LEFT JOIN history_runs fixed ON (fixed.history, fixed.position) = (overall.history, fix)
