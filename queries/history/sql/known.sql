-- The kept states, each with whether its defect still counts as present in its test.
WITH judged AS (
    SELECT *, seen_rate(shown, missed, quiet_unchanged) AS rate, quiet_needed(rate) AS needed,
           -- A test that is gone, while the defect shows in another of its suite, was renamed.
           quiet < needed AND greatest(listed, last) >= last_in_suite AS unproven
    FROM kept JOIN (SELECT history, fingerprint, tool, suite, max(last_unfiltered) AS last_in_suite
                    FROM kept GROUP BY ALL) USING (history, fingerprint, tool, suite)
), closed AS (
    -- The first closure after a run ends what that run showed. It is known by its last run.
    SELECT history, fingerprint, position AS last, min(last_run) AS closure
    FROM closures JOIN kept_runs ON run_id <= last_run
    SEMI JOIN (SELECT history, fingerprint, last AS position FROM kept) USING (history, fingerprint, position)
    GROUP BY ALL
)
SELECT *, unproven AND closure IS NULL AS unfixed
FROM judged LEFT JOIN closed USING (history, fingerprint, last)
