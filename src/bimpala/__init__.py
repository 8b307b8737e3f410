"""Bilinear IMPALA agents on ProcGen: train them, read their weights, and trace their predictions."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
