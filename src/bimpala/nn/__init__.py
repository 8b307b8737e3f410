"""Gated layers, the agent and its named sites, and the agent file."""

from bimpala.lazy import exports
from bimpala.nn.agent import SITES, Agent, Origin
from bimpala.nn.file import save
from bimpala.nn.gates import Gate, GatedConv2d, GatedLinear

__all__ = ["SITES", "Agent", "Gate", "GatedConv2d", "GatedLinear", "Origin", "load", "save"]
__getattr__ = exports(__name__, {"load": "run"})
