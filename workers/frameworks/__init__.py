"""Finding, listing and selecting the tests of each framework."""
