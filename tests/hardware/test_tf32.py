"""The TF32 switches, whichever of torch's two APIs a user has set them by."""

import pytest
import torch

from bimpala.hardware.tf32 import TF32

BACKENDS = torch.backends
WAYS = {
    "older": (lambda: torch.set_float32_matmul_precision("medium"), TF32(False, "medium")),
    "older, by backend": (lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True), TF32(False, "high")),
    "newer": (lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"), TF32(False, "high")),
    "newer, for cuDNN": (lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "tf32"), TF32(True, "highest")),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_switches_are_read_set_and_put_back(way):
    switch, expected = WAYS[way]
    with TF32().applied():
        switch()
        assert TF32.current() == expected
        for other in (TF32(), TF32(True, "high")):
            with other.applied():
                assert TF32.current() == other
                assert (BACKENDS.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == other
            assert TF32.current() == expected


def test_a_general_setting_does_not_show_through():
    with TF32(True, "high").applied(), BACKENDS.flags(fp32_precision="tf32"):
        TF32().apply()
        assert TF32.current() == TF32()
