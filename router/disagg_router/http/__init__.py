"""The OpenAI-compatible HTTP API, with health, status and metrics."""
