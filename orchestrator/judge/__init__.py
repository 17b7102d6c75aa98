"""Decides what the facts prove, and which tests must run again. It touches no process or file."""
