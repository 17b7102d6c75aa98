-- The state of each defect in each test on each GPU model. Runs are known by their positions.
CREATE TABLE no_states (
    fingerprint VARCHAR, test_key BIGINT,
    gpu VARCHAR,  -- Empty if it is not known.
    first INTEGER, last INTEGER,
    -- How often it showed, and how often it failed to show although it was there.
    shown INTEGER, missed INTEGER,
    -- The full checks since it last showed: all, those of that same build, and the first of another.
    quiet INTEGER, quiet_unchanged INTEGER, first_quiet INTEGER,
    -- The last run that had its test, the last unfiltered one that showed it, and the last that
    -- checked its test in full but is no evidence, with the reason.
    listed INTEGER, last_unfiltered INTEGER, rejected INTEGER, objection VARCHAR,
    -- The rest is as it last showed.
    build VARCHAR, tool VARCHAR, suite VARCHAR, of_one_test BOOLEAN, suppressed BOOLEAN,
    launch VARCHAR,  -- Its kernel or, for a race whose report names none, its function.
    names_kernel BOOLEAN,
    lines BIGINT[],
    -- A digest of how its test was checked, or null. While that stays the same, no run is read again.
    way UBIGINT,
    -- These are of the defect in all of its tests.
    line_count INTEGER,
    kind VARCHAR, severity VARCHAR, function VARCHAR, kernel VARCHAR, file VARCHAR, line BIGINT
);
-- These stay empty unless the store has closures.
CREATE TABLE closures (fingerprint VARCHAR, last_run VARCHAR);
CREATE TABLE kept_runs (history INTEGER, position INTEGER, run_id VARCHAR);

-- The share of its runs in which it showed, while it was there.
CREATE MACRO seen_rate(shown, missed, quiet_unchanged) AS shown / (shown + missed + quiet_unchanged);
-- No defect needs more quiet runs. One that returns after more has come back, and was not just rare.
CREATE MACRO most_quiet_runs() AS 30;
-- It is fixed once so many quiet runs would have a chance of 1%, had it still been there.
CREATE MACRO quiet_needed(rate) AS
    CASE WHEN rate = 1 THEN 1 ELSE least(most_quiet_runs(), ceil(ln(0.01) / ln(1 - rate)))::INTEGER END;

-- A set of the runs in one step is a number with a bit for each run.
CREATE MACRO last_of(bits) AS floor(log2(nullif(bits, 0)))::INTEGER;
CREATE MACRO first_of(bits) AS last_of(bits & -bits);
CREATE MACRO up_to(number) AS (1::BIGINT << number) - 1;
