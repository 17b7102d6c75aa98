-- Open defects, oldest first, with their age in days at the latest run.
-- $limit = 50
SELECT fingerprint, date_diff('day', first_seen, (SELECT max(started_at) FROM runs)) AS age_days,
       kind, function, file, line, first_seen, last_seen
FROM defects WHERE status = 'open' ORDER BY first_seen, fingerprint LIMIT $limit::INTEGER;
