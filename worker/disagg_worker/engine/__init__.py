"""The step loop, which drives the scheduler and the executor."""
