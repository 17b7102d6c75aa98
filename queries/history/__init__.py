"""What became of each defect over the runs of a branch."""
