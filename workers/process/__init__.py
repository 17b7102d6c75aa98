"""Starts a sanitized process, follows its output, and ends it."""
