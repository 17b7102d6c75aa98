"""A GPU, its sanitizer, and the worker that owns them."""
