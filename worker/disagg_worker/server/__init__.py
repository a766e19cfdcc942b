"""The shell around the engine: a rank's process, sessions, the model's thread, probes, metrics."""
