"""A step's sequences as tensors, on the device that runs it."""
