"""Sizes and loads a model, and runs each step's plan on it."""
