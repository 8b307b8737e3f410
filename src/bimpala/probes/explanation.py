"""The whole protocol for one probe: its eigenfilters, one maze to look at, and every causal test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from bimpala import eigen, viz
from bimpala.display import Parts, Shown, Table, estimate
from bimpala.display.words import MEASURES, VERDICTS, intervention_name
from bimpala.envs.geometry import WHOLE_FRAME, Geometry, Landmarks, geometry_of
from bimpala.envs.maze import Maze
from bimpala.envs.policy_map import PolicyMap, policy_map
from bimpala.errors import InputError, check_range, choice
from bimpala.nn.sites import Network
from bimpala.probes import causal
from bimpala.probes.probe import Probe
from bimpala.probes.protocol import RANKINGS, Decomposition, decompose_probe
from bimpala.probes.scenes import Pair, render
from bimpala.probes.verdicts import Effect

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True)
class Explanation(Shown):
    """What `explain` found.

    Attributes:
        channel_values: The gate's spectrum along each single channel, to set beside the singular channels'.
        frames: One pair of mazes, with the concept and without.
        maps: λ (f∗X)² on those frames, for the first component's most "positive" and most "negative" eigenfilter.
            A sign that the spectrum lacks is left out.
        policies: The policy in that pair's mazes, and in the first once the top eigenfilters are removed. Heist
            has none.
        geometry: Where the maps lie in the frames.
        landmarks: In mazes, where the mouse and the cheese are in each of the frames.
    """

    decomposition: Decomposition
    channel_values: Float[Tensor, "channel term"]
    frames: UInt8[np.ndarray, "2 64 64 3"]
    maps: Mapping[str, Float[Tensor, "2 h w"]]
    policies: Mapping[str, PolicyMap]
    interventions: Sequence[Effect]
    geometry: Geometry = WHOLE_FRAME
    landmarks: Sequence[Landmarks] = ({}, {})

    def summary(self) -> Parts:
        return effect_summary("Effects, with 95% intervals", self.interventions)

    def table(self) -> "DataFrame":
        """A row for each causal test, with the fields of its `Effect`."""
        return effect_table(self.interventions)

    def plot(self) -> "Figure":
        """Each measure before its intervention, after it, and after a random one."""
        return viz.plot_interventions(self.interventions)


def effect_name(test: Effect) -> str:
    return f"{intervention_name(test.intervention, test.target)}: {MEASURES[test.intervention, test.measure]}"


def effect_summary(title: str, effects: Sequence[Effect]) -> Parts:
    rows = [
        (
            effect_name(test),
            estimate(test.effect, ".3f"),
            estimate(test.excess, ".3f"),
            VERDICTS.get(test.verdict, test.verdict),
        )
        for test in effects
    ]
    yield Table(title, ("", "effect", "beyond random", "verdict"), rows)
    yield "An effect is positive if the measure moved the way that it would if the agent used the concept."


def effect_table(effects: Sequence[Effect]) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(
        {
            "intervention": test.intervention,
            "target": test.target,
            "measure": test.measure,
            **test.baseline.columns("baseline"),
            **test.treated.columns("treated"),
            **test.control.columns("control"),
            **test.effect.columns("effect"),
            **test.excess.columns("excess"),
            "margin": test.margin,
            "verdict": test.verdict,
        }
        for test in effects
    )


def explain(
    agent: Network,
    probe: Probe,
    pairs: Sequence[Pair],
    *,
    k: int = 8,
    by: str = "contribution",
    label: str | None = None,
    patch_sites: Sequence[str] | None = None,
    strength: float = 1.0,
    max_steps: int = 200,
    seed: int = 0,
) -> Explanation:
    """Rank a probe's eigenfilters on the first half of `pairs`, and test them on the second.

    Args:
        pairs: Mazes (with the concept, without), as from `Concept.contrasts`.
        k: How many eigenfilters to remove.
        by: Their ranking: contribution or importance.
        label: For a probe of classes, the class to explain.
        patch_sites: Sites to patch whole; by default the gate before the probe.
        strength: A factor on the steering vectors. Steering is tested only if the pairs differ in having a cheese.
        max_steps: Steps allowed in each maze.
    """
    check_settings(agent, k=k, by=by, patch_sites=patch_sites, strength=strength, max_steps=max_steps)
    if len(pairs) < 2 * causal.MIN_PAIRS:
        raise InputError(f"ranking and testing need {2 * causal.MIN_PAIRS} pairs of mazes or more, not {len(pairs)}")
    reference, tested = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
    present, absent = (render(mazes) for mazes in zip(*reference, strict=True))
    found = decompose_probe(agent, probe, present, absent, label=label)

    effects = causal.removal(agent, probe, found, tested, k=k, by=by, label=label, max_steps=max_steps, seed=seed)
    effects += [causal.patching(agent, site, tested, seed=seed) for site in patch_sites or [found.gate]]
    effects += [causal.patching(agent, probe, tested, label=label, seed=seed)]
    if causal.can_steer(pairs):
        effects += causal.steering(
            agent, probe, reference, tested, label=label, strength=strength, max_steps=max_steps, seed=seed
        )

    shown, first = tested[0], found.spectra[0]
    frames = render(shown)
    written = first.contributions(eigen.layer_input(agent, found.gate, frames)).view(2, -1, *found.positions.shape[1:])
    signs = {"positive": first.values, "negative": -first.values}
    maps = {name: written[:, values.argmax()] for name, values in signs.items() if values.max() > 0}
    edited = causal.without(agent, found, causal.top_terms(found, k, by))
    players = {
        "with the concept": (agent, shown[0]),
        f"with it, top {k} removed": (edited, shown[0]),
        "without": (agent, shown[1]),
    }
    policies = {title: policy_map(*each) for title, each in players.items() if isinstance(shown[0], Maze)}
    channel_values = eigen.decompose(agent, found.gate, torch.eye(found.channels.shape[1])).values
    marks = [getattr(scene, "landmarks", {}) for scene in shown]
    return Explanation(found, channel_values, frames, maps, policies, effects, geometry_of(agent), marks)


def check_settings(
    agent: Network, *, k: int, by: str, patch_sites: Sequence[str] | None, strength: float, max_steps: int
) -> None:
    """Refuse bad options before the long work that comes ahead of their use."""
    check_range("the number of eigenfilters to remove", k, 1, 10**6)
    check_range("strength", strength, -causal.MAX_STRENGTH, causal.MAX_STRENGTH)
    check_range("max_steps", max_steps, 1, 10**9)
    choice("ranking", by, RANKINGS)
    for site in patch_sites or ():
        choice("site", site, agent.sites)
