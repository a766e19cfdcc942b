"""The server around the engine: rank processes, router sessions, probes and metrics."""
