"""Every decision that a worker makes, as pure state: no torch, no I/O and no clock."""
