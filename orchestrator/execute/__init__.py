"""Runs the workers, on Ray or in the driver's own process."""
