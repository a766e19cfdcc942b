"""The OpenAI-compatible front end: text in, token ids to the workers, text out."""
