"""Moves a prompt's KV from a prefill worker's pool into a decode worker's.

`receiver` keeps lanes to each prefill worker, `lane` is the decode end of one, and `sender` is the
prefill end. proto/worker.proto describes the messages.
"""
