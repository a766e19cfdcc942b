"""A load test for any OpenAI server."""
