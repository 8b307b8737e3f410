from types import SimpleNamespace

import numpy as np
import torch

from bimpala.probes.explanation import Illustration
from bimpala.viz.probes import plot_activations


def test_a_maps_entry_is_drawn_where_its_centre_lies_in_the_frame_beside_it(frames):
    maps = torch.rand(2, 8, 8)
    axes = plot_activations(SimpleNamespace(illustration=Illustration(frames[:2].numpy(), {"positive": maps}, {}))).axes
    for frame, drawn, values in zip(axes[0:6:2], axes[1:6:2], (*maps, maps[0] - maps[1]), strict=True):
        left, right, bottom, top = drawn.images[0].get_extent()
        assert (top + 3.5 * (bottom - top) / 8, left + 5.5 * (right - left) / 8) == (8 * 3, 8 * 5)
        assert (drawn.get_xlim(), drawn.get_ylim()) == (frame.get_xlim(), frame.get_ylim())
        assert np.array_equal(drawn.images[0].get_array(), values)
