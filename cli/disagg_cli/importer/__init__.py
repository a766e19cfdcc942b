"""What the importers of TensorRT-LLM and vLLM share.

Each has a table with a rule for every key. Its input becomes entries, the rules turn those into
fields of a spec, and a report says what became of each.
"""
