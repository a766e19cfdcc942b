"""Dispatch of token-level requests: worker sessions, queueing, load balancing and migration.

Time comes only from the running loop and the network only from a `Dialer`. There are no threads and
no randomness, so this package runs unchanged, and repeatably, on a simulated loop.
"""
