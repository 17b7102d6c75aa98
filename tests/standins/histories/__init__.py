"""Generated histories of a project: their steps, the rules that judge them, and how they run."""
