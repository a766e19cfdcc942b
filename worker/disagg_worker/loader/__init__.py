"""Sizes a model from its config, checks its checkpoint, and loads a rank's weights."""
