"""Helpers for the process and its machine."""
