"""The sampler as tensor code, with its state in each slot. Nothing here waits for the device."""
