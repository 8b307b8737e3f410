"""Which figures show a layer's spectrum, for the agent and the frames that there are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bimpala import eigen
from bimpala.eigen.circuits.finding import activation_maps
from bimpala.eigen.layer_spectrum import LayerSpectrum, random_directions
from bimpala.envs.base import Frame
from bimpala.envs.geometry import Landmarks, geometry_of
from bimpala.results import Figures
from bimpala.viz import eigenfilters

_CROPS = 3


@dataclass(frozen=True, kw_only=True)
class SpectrumFigures:
    """What the figures are drawn from.

    Attributes:
        frames: Those in which to look for what excites each eigenfilter.
        picture: Gives what to draw for one of them, by its index. None if they are noise.
        frame: The one over which the eigenfilters' maps are drawn, if the layer has maps.
        seed: For the random direction.
    """

    model: Any
    found: LayerSpectrum
    frames: np.ndarray
    picture: Callable[[int], Frame] | None
    frame: Frame | None
    landmarks: Landmarks | None
    seed: int

    def by_name(self) -> Figures:
        figures: Figures = {"filters": self._filters}
        if self.frame is not None and self._is_convolution:
            figures["activations"] = self._activations
        if self.picture is not None:
            figures["top_frames"] = self._top_frames
        return figures | {"spectra": self._spectra}

    @property
    def _is_convolution(self) -> bool:
        return self.found.filters.ndim > 2

    def _spectra(self) -> Figure:
        found = self.found
        random = eigen.decompose(self.model, found.site, random_directions(found.vector, self.seed)[0])
        spectra = {found.direction: found, "a random direction, as long": random}
        if found.vector.count_nonzero() > 1:
            largest = int(found.vector.abs().argmax())
            spectra[f"channel {largest}, its largest"] = eigen.decompose(self.model, found.site, channel=largest)
        return eigenfilters.plot_spectra(spectra)

    def _filters(self) -> Figure:
        found = self.found
        if self.frame is not None:
            return self._responses(self.frame)
        if found.inputs:
            return eigenfilters.plot_inputs(found, found.inputs, self.model.scale, count=found.shown)
        return eigenfilters.plot_filters(found, count=found.shown)

    def _responses(self, frame: Frame) -> Figure:
        site = self.found.site
        top = self.found.top(self.found.shown)
        peaks = {s: eigen.top_frames(self.model, site, top, self.frames, count=_CROPS, sign=s) for s in (1, -1)}
        if self._is_convolution:
            maps = top.activations(eigen.layer_input(self.model, site, frame[None]))[0]
        else:
            maps = activation_maps(self.model, site, top, frame)
        reach = self.model.receptive_field(site) if hasattr(self.model, "receptive_field") else 64
        return eigenfilters.plot_responses(self.found, peaks, self.frames, reach, frame, maps, self.landmarks)

    def _activations(self) -> Figure:
        assert self.frame is not None
        return eigenfilters.plot_activations(
            self.found,
            eigen.layer_input(self.model, self.found.site, self.frame[None])[0],
            self.frame,
            count=self.found.shown,
            geometry=geometry_of(self.model),
            landmarks=self.landmarks,
        )

    def _top_frames(self) -> Figure:
        assert self.picture is not None
        peaks = eigen.top_frames(self.model, self.found.site, self.found.top(self.found.shown), self.frames)
        if peaks.grid != (1, 1):  # a box marks a place in the frame itself
            return eigenfilters.plot_top_frames(peaks, self.frames)
        pictures: Any = {index: self.picture(index) for index in peaks.indices.unique().tolist()}
        return eigenfilters.plot_top_frames(peaks, pictures)
