"""Concepts in heist. Each level gives a pair of scenes that share its walls, its background and the player's place."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from bimpala.envs.heist import QUADRANTS, TARGETS, Heist

ANSWERS: dict[str, Callable[[Any], Any]] = {
    name: attrgetter(name) for name in ("keys_held", "next_target", "gem_quadrant")
}
CLASSES = {"next_target": TARGETS, "gem_quadrant": QUADRANTS}


def vary(concept: str, scene: Heist, random: np.random.Generator) -> tuple[Heist, Heist] | None:
    """Two stages of the level; or one stage, with the gem in two cells."""
    if concept == "gem_quadrant":
        scene = scene.at_stage(int(random.integers(2 * scene.keys + 1)))
        first, second = (replace(scene, gem=scene.free[i]) for i in random.choice(len(scene.free), 2, replace=False))
        return first, second
    if not scene.keys:
        return None
    first, second = (scene.at_stage(int(stage)) for stage in random.choice(2 * scene.keys + 1, 2, replace=False))
    return first, second
