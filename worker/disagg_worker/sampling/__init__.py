"""From logits to tokens. A token follows from the request's history alone, so any worker agrees.

`sampler.py` does it on the host, a row at a time. `device/` does the same as tensor code on a GPU.
"""
