"""The questions that commands ask of a store."""
