"""Pure decisions: which tests share a process, on which GPU, and when."""
