"""From logits to tokens, as a request's `Sampling` and `Controls` ask. All of it follows from the
request's history, so it is the same on whichever worker has the tokens."""
