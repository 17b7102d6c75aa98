-- The manual offers this for users' SQL. The product reads the column `conclusive`.
CREATE OR REPLACE MACRO fully_checked(verdict, complete, ended_early) AS
    verdict IN ('clean', 'findings') AND complete AND NOT ended_early;
