"""The worker, its GPUs, its limits, and the files that are sent to it."""
