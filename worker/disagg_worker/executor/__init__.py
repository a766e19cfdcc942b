"""Runs a scheduled step on the CPU or a GPU, on every rank."""
