-- The states under their heirs' fingerprints. An heir that has a state of its own keeps that.
SELECT DISTINCT ON (coalesce(heir, fingerprint), states.test_key, gpu)
       states.* REPLACE (coalesce(heir, fingerprint) AS fingerprint)
FROM states LEFT JOIN heirs ON old = fingerprint AND heirs.test_key = states.test_key
ORDER BY heir IS NOT NULL, first, old
