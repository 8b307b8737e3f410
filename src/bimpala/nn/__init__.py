"""Gated layers, the networks and their named sites, and the agent file."""

from bimpala.nn.agent import SITES, Agent
from bimpala.nn.file import save
from bimpala.nn.gates import Gate, GatedConv2d, GatedLinear
from bimpala.nn.impala import Impala
from bimpala.nn.mlp import MLP
from bimpala.nn.origin import Origin
from bimpala.nn.sites import wrap

__all__ = ["MLP", "SITES", "Agent", "Gate", "GatedConv2d", "GatedLinear", "Impala", "Origin", "save", "wrap"]
