"""Gives a node copies of the suites that it lacks, and runs them under the submitter's paths."""
