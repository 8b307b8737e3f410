"""Mechanisms from the weights: the eigenfilters of bilinear layers, their circuits, and edits that test them."""

from bimpala.eigen.ablation import Ablation, ablate
from bimpala.eigen.activations import TopFrames, layer_input, residual, top_frames
from bimpala.eigen.circuits.finding import circuit, mean_circuit
from bimpala.eigen.circuits.result import Circuit
from bimpala.eigen.directions import action_weights, as_direction
from bimpala.eigen.edits import keep, remove, truncate
from bimpala.eigen.forms import interaction_tensor, quadratic_form
from bimpala.eigen.layer_spectrum import LayerSpectrum
from bimpala.eigen.layers import bilinear_sites
from bimpala.eigen.spectrum import Spectrum, decompose, overlap

__all__ = [
    "Ablation",
    "Circuit",
    "LayerSpectrum",
    "Spectrum",
    "TopFrames",
    "ablate",
    "action_weights",
    "as_direction",
    "bilinear_sites",
    "circuit",
    "decompose",
    "interaction_tensor",
    "keep",
    "layer_input",
    "mean_circuit",
    "overlap",
    "quadratic_form",
    "remove",
    "residual",
    "top_frames",
    "truncate",
]
