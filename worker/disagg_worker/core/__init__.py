"""Plain data that every other package shares: requests, steps, KV layouts and topologies."""
