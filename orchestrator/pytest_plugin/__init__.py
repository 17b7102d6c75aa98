"""`pytest --cudasan`: pytest collects and reports the tests, and a sweep runs them."""

OPTION = "--cudasan"
