"""The HTML page that explains an agent. Python gathers its numbers, and the templates in `assets/` hold its words."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
