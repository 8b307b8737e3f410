"""torch's two switches that round float32 products: cuDNN's for convolutions, and that for matrix products.

torch has an older API for them (`allow_tf32`) and a newer (`fp32_precision`), and reading the older raises once the
two disagree. So they are read here by the newer, which always works, and set by both, so that they agree.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_backends: Any = torch.backends  # its stubs lack the newer API


class TF32(NamedTuple):
    """A setting of both switches. The default rounds nothing.

    >>> with TF32(convolutions=True, matmul="high").applied():
    ...     TF32.current()
    TF32(convolutions=True, matmul='high')

    Attributes:
        convolutions: Whether cuDNN may round to TF32.
        matmul: As for `torch.set_float32_matmul_precision`: "highest", "high" for TF32, or "medium" for bfloat16.
    """

    convolutions: bool = False
    matmul: str = "highest"

    @classmethod
    def current(cls) -> "TF32":
        if _backends.mkldnn.matmul.fp32_precision == "bf16":
            matmul = "medium"
        elif "tf32" in (_backends.cuda.matmul.fp32_precision, _backends.mkldnn.matmul.fp32_precision):
            matmul = "high"
        else:
            matmul = "highest"
        return cls(_backends.cudnn.conv.fp32_precision == "tf32", matmul)

    def apply(self) -> None:
        """Set both switches, for the whole process."""
        allow_in_convolutions(self.convolutions)
        torch.set_float32_matmul_precision(self.matmul)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set both switches, and put them back afterwards."""
        before = TF32.current()
        self.apply()
        try:
            yield
        finally:
            before.apply()

    def rounds(self, device: torch.device) -> bool:
        """Whether float32 products on this device may be rounded."""
        return self.matmul != "highest" or (self.convolutions and device.type == "cuda")


def allow_in_convolutions(allowed: bool) -> None:
    """Set cuDNN's switch alone."""
    _backends.cudnn.allow_tf32 = allowed
    # The line above leaves "none" for False, which would inherit a general `torch.backends.fp32_precision`.
    for operator in (_backends.cudnn.conv, _backends.cudnn.rnn):
        operator.fp32_precision = "tf32" if allowed else "ieee"
