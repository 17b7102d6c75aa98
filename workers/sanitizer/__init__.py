"""compute-sanitizer: its flags, its output, and the identity of what it finds."""
