"""Input and output processing: requests to token ids, and generated tokens to events."""
