-- The states after `step`, whose first run has the position $start.
WITH counted AS (
    SELECT *, shown_bits > 0 AS showed,
           (quiet_bits & ~coalesce(rejected_bits, 0)) | coalesce(replaced_bits, 0) AS evidence,
           evidence & ~coalesce(up_to(last_of(shown_bits)), 0) AS since_last,
           -- Quiet runs before a sighting were misses, unless there were too many of them for that.
           quiet + bit_count(evidence & up_to(first_of(shown_bits))) AS gap,
           showed AND coalesce(gap > most_quiet_runs(), true) AS afresh,
           bit_count(evidence & ~since_last & ~coalesce(up_to(first_of(shown_bits)), 0)) AS in_between,
           since_last & coalesce(build_bits, 0) AS unchanged
    FROM step LEFT JOIN weighed USING (fingerprint, test_key, gpu)
    LEFT JOIN (SELECT build, bit_or(bit) AS build_bits FROM positions GROUP BY ALL) USING (build)
)
SELECT fingerprint, test_key, gpu,
       coalesce(first, $start + first_of(shown_bits))::INTEGER AS first,
       coalesce($start + last_of(shown_bits), last)::INTEGER AS last,
       (if(afresh, 0, shown) + bit_count(shown_bits))::INTEGER AS shown,
       (if(afresh, 0, missed + coalesce(gap, 0)) + in_between)::INTEGER AS missed,
       (if(showed, 0, quiet) + bit_count(since_last))::INTEGER AS quiet,
       (coalesce(quiet_unchanged, 0) + bit_count(unchanged))::INTEGER AS quiet_unchanged,
       coalesce(first_quiet, $start + first_of(since_last & ~unchanged))::INTEGER AS first_quiet,
       coalesce($start + last_of(listed_bits), listed, 0)::INTEGER AS listed,
       coalesce($start + last_of(shown_bits & $unfiltered), last_unfiltered, 0)::INTEGER AS last_unfiltered,
       coalesce($start + last_of(rejected_bits), rejected)::INTEGER AS rejected,
       coalesce(last_objection, objection) AS objection,
       build, tool, suite, of_one_test, suppressed, launch, names_kernel, lines,
       if(showed, way_in_step, way) AS way, line_count,
       kind, severity, function, kernel, file, line
FROM counted
