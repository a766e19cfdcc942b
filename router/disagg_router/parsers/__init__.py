"""A chat answer's parts: its reasoning, its content and its tool calls."""
