"""Sanitizer output, as findings."""
