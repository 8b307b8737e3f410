"""Results in words: the tables that commands print, and the HTML page that explains an agent."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
