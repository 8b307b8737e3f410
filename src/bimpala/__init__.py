"""Bilinear IMPALA agents on ProcGen: train them, read their weights, and trace their predictions."""

import sys

import lazy_loader

if sys.platform == "win32":
    sys.exit("bimpala runs on Linux and macOS. On Windows, install it inside WSL: https://aka.ms/wslinstall")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
