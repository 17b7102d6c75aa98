"""Keeps one GitHub issue for each defect of the main branches."""
