-- Each suppression: how many findings it hid when last in force, and when it last hid any.
SELECT rule.name AS name, arg_max(rule.reason, run_id) AS reason, arg_max_null(rule.expires, run_id) AS expires,
       arg_max(rule.expired, run_id) AS expired, arg_max(rule.uses, run_id) AS uses,
       max(run_id) FILTER (rule.uses > 0) AS last_used
FROM (SELECT run_id, unnest(suppressions) AS rule FROM runs)
GROUP BY ALL ORDER BY uses DESC, name;
