"""The ranks of one worker: the leader plans, and followers run what it sends them."""
