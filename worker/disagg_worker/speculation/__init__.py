"""Drafters guess the next tokens, and the verifier turns the target's logits into tokens."""
