"""KV transfer: moves a prompt's KV blocks from a prefill worker's pool to a decode worker's.

A transfer session is one `Prefill` gRPC stream plus one link for each pair of ranks. `session` is
its decode end, `receiver` keeps a pool of them, and `sender` is its prefill end. Between any two
workers, `fetcher` uses the same sessions to copy a cached prefix. Bytes go through `links`, each
rank's `agent` and a `transport`. proto/worker.proto has the messages.
"""
