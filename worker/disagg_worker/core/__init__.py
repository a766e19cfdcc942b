"""Plain data that every other package shares: requests, steps, layouts and limits."""
