"""Reads and checks the files that the spec's `security` section points to."""
