"""The KV cache's disk tier: `saver` writes blocks behind the steps, and `restorer` reads them back.

The leader decides, and each rank's `agent` moves its own share between its pool and its `folder`.
Bytes always stop in a staging buffer on the way, so no block is ever held while a disk is awaited.
"""
