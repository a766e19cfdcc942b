"""Request telemetry: Prometheus metrics, the request log and OpenTelemetry traces."""
