"""Decides which tests share a process, on which GPU, and when. It touches no process or file."""
