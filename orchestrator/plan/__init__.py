"""Decides which tests run."""
