"""Moves a prompt's KV from a prefill worker's pool into a decode worker's.

`receiver` keeps transfer sessions to each prefill worker, `session` is the decode end of one, and `sender` is the
prefill end. proto/worker.proto describes the messages.
"""
