"""What the router tells of its requests: metrics, a log line for each, and traces."""
