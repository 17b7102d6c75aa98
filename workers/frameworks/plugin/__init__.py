"""Goes on a suite's PYTHONPATH, so it holds the pytest plugin and nothing else."""
