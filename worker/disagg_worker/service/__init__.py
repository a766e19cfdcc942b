"""The shell around the core: gRPC, the step loop, probes, the watchdog and metrics."""
