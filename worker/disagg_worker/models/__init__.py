"""Model families, each composed of shared parts. Only `loader` imports torch.

A part is a frozen description of sizes and options. Its `build` asks a `Builder` for this rank's
cuts of the checkpoint, and gives the function that runs it. Since that is the only place that knows
a tensor's name and shape, what is counted cannot differ from what is loaded.
"""
