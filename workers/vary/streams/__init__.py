"""`--vary streams` finds the launches that ignore the current stream."""
