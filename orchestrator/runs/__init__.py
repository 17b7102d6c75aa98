"""Makes a run, by a sweep, a resume, an import or a merge."""
