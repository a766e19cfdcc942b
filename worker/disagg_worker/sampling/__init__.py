"""What a request's `Controls` do to its logits. All of it follows from the request's history, so it
is the same on whichever worker has the tokens."""
