"""The dual form: a prediction as a sum over the training samples that shaped the weights."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
