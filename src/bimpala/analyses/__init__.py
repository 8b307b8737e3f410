"""One function for each command. It takes the command's options, computes, saves, and returns an `Analysis`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
