"""Tells whether a defect is still there, and which commit brought it."""
