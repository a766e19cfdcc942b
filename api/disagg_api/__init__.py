"""What router, worker and operator share: the spec, the error table and the protocol."""

__version__ = "0.1.0"
