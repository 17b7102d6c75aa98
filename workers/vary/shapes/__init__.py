"""`--vary shapes` calls a test's body again with other sizes."""
