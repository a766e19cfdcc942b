"""Drafters, which guess the next tokens, and the rules that accept their guesses."""
