"""The demo's suite, and the recordings that stand in for a GPU."""
