"""Speculative decoding: drafters, and the rules that accept their drafts."""
