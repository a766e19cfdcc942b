"""Model families, each composed of shared layers. Describing one imports no torch.

A layer is a frozen description of sizes and options. Its `build` asks a `Builder` for this rank's
shards of the checkpoint, and returns its forward function. Since that is the only place that knows
a tensor's name and shape, what is counted cannot differ from what is loaded.
"""
