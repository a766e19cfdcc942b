"""One module for each family, which `registry` finds here by itself.

It has `ARCHITECTURES`, the class names that config.json may give, and `describe`.
"""
