"""Finds the suites that the user named, and lists their tests."""
