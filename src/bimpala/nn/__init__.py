"""Gated layers, the agent and its named sites, and the agent file."""

from bimpala.nn.agent import SITES, Agent, Origin
from bimpala.nn.file import load, save
from bimpala.nn.gates import Gate, GatedConv2d, GatedLinear

__all__ = ["SITES", "Agent", "Gate", "GatedConv2d", "GatedLinear", "Origin", "load", "save"]
