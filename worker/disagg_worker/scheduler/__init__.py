"""Decides what each step computes. Pure state: no torch, no I/O and no clock."""
