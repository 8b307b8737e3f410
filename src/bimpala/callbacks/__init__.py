"""Callbacks that watch a run and change nothing in it."""

from bimpala.callbacks.attention_maps import AttentionMaps
from bimpala.callbacks.held_out import HeldOut
from bimpala.callbacks.progress_bar import StepsBar
from bimpala.callbacks.spectra import SpectraLogger
from bimpala.callbacks.watcher import Watcher

__all__ = ["AttentionMaps", "HeldOut", "SpectraLogger", "StepsBar", "Watcher"]
