"""Accounts for the KV cache's blocks, and plans their copies. Pure state, like the scheduler."""
