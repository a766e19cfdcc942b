"""The HTTP dialects. Each parses a body to a `GenerationRequest`, and formats the output events.

To add one, subclass `RequestBody` and `ResponseFormatter` from `base` in a new module, and list the
body in `PROTOCOLS` in `http/server.py`.
"""
