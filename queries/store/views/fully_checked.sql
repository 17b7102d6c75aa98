-- Whether a result that lacks a defect is evidence that the defect is not there.
CREATE OR REPLACE MACRO fully_checked(verdict, complete, ended_early) AS
    verdict IN ('clean', 'findings') AND complete AND NOT ended_early;
