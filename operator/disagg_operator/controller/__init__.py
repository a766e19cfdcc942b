"""The I/O around the planner: leader election, watches, the reconcile loop and its writes."""
