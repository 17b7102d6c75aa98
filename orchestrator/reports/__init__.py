"""A stored run, as text and files for people and CI."""
