-- The kept states, each with whether its defect still counts as present in its test.
WITH judged AS (
    SELECT *, seen_rate(shown, missed, quiet_unchanged) AS rate, quiet_needed(rate) AS needed,
           -- A test that is gone, while the defect shows in another of its suite, was renamed.
           quiet < needed AND greatest(listed, last) >= last_in_suite AS unfixed
    FROM kept JOIN (SELECT history, fingerprint, tool, suite, max(last_unfiltered) AS last_in_suite
                    FROM kept GROUP BY ALL) USING (history, fingerprint, tool, suite)
)
FROM judged
