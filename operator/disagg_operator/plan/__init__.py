"""The pure planner: from a spec and the observed cluster to the next writes and the status."""
