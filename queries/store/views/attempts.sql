-- A result that took one usual try stores no list of tries: its own columns describe that try.
CREATE VIEW attempts AS
SELECT run_id, tool, suite, test, test_key, number, unnest(attempt)
FROM (SELECT run_id, tool, suite, test, test_key,
             generate_subscripts(tries, 1) AS number, unnest(tries) AS attempt
      FROM results)
UNION ALL BY NAME
SELECT run_id, tool, suite, test, test_key, 1 AS number, outcome,
       CASE WHEN checked AND NOT faulted THEN reason END AS message,
       CASE WHEN NOT checked THEN reason END AS unchecked_reason,
       CASE WHEN faulted THEN coalesce(reason, 'a device fault') END AS fault,
       ended_early AND outcome <> 'failed' AS ended_early,
       []::BIGINT[] AS logged_errors,
       verdict <> 'no-cuda' AS used_cuda,
       false AS alone,
       []::VARCHAR[] AS conditions,
       true AS counts,
       duration_s, host, gpu_uuid, log
FROM results WHERE tries IS NULL AND outcome <> 'not-run';
