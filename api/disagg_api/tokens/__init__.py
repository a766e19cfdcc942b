"""A model's vocabulary, which routers and workers must read alike."""
