"""The operations that models are written in, and their kernels. Start at `table.py`."""
