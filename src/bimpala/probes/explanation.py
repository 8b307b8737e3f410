"""The whole protocol for one probe: its eigenfilters, one pair of frames to look at, and every causal test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from bimpala import eigen, viz
from bimpala.display import Parts, Table, estimate, number
from bimpala.display.words import SCORES, concept_name, intervention_name
from bimpala.envs.geometry import WHOLE_FRAME, Geometry, Landmarks, geometry_of
from bimpala.envs.maze import Maze
from bimpala.envs.policy_map import PolicyMap, policy_map
from bimpala.errors import InputError, check_range, choice
from bimpala.nn.sites import Network
from bimpala.probes import causal, scenes
from bimpala.probes.probe import Probe
from bimpala.probes.protocol import RANKINGS, Decomposition, decompose_probe
from bimpala.probes.scenes import Pair, render
from bimpala.probes.verdicts import CAUSAL, Effect
from bimpala.results import UNSAVED, Figures, Files, Result

if TYPE_CHECKING:
    from pandas import DataFrame

_LISTED = 16
_ESTIMATES = ("baseline", "treated", "control", "effect", "excess")


@dataclass(frozen=True)
class Eigenfilter:
    """One term of one singular component of the probe. `value` is its eigenvalue."""

    component: int
    term: int
    value: float
    importance: float
    contribution: float


@dataclass(frozen=True)
class Illustration:
    """One pair of frames, with the concept and without, and what the eigenfilters do on them.

    Attributes:
        maps: λ (f∗X)² on the frames, for the first component's most "positive" and most "negative" eigenfilter.
            A sign that the spectrum lacks is left out.
        policies: The policy in both mazes, and in the first once the top eigenfilters are removed. Heist has none.
        geometry: Where the maps lie in the frames.
        landmarks: In mazes, where the mouse and the cheese are in each of the frames.
    """

    frames: UInt8[np.ndarray, "2 64 64 3"]
    maps: Mapping[str, Float[Tensor, "2 h w"]]
    policies: Mapping[str, PolicyMap]
    geometry: Geometry = WHOLE_FRAME
    landmarks: Sequence[Landmarks] = ({}, {})


@dataclass(frozen=True, kw_only=True)
class Explanation(Result):
    """A probe's eigenfilters, and the causal tests. `Decomposition` describes the fields from `gate` to `spectra`.

    Attributes:
        probe: The probe's test scores by name, with its `ridge` and `seed`.
        eigenfilters: The top 16 by contribution, as `eigenfilters_by_importance` are by importance.
        overlap: The |cosine| between each two of the top 16 by `rank_by`.
        levels: How many the causal tests used, each for at most `max_steps`.
        fitted: The probe itself. A loaded explanation lacks this and the fields after it.
        channel_values: The gate's spectrum along each single channel, to set beside the singular channels'.
    """

    COMMAND = "explain"

    concept: str | None
    cell: tuple[int, ...] | None
    label: str | None
    site: str
    probe: dict[str, Any]
    gate: str
    singular_values: list[float]
    explained_variance: list[float]
    components_for_90: int
    gap: float
    skip_share: float
    residual: float
    spectra: list[list[float]] = field(repr=False)
    eigenfilters: list[Eigenfilter] = field(repr=False)
    eigenfilters_by_importance: list[Eigenfilter] = field(repr=False)
    overlap: list[list[float]] = field(repr=False)
    rank_by: str
    levels: int
    max_steps: int
    interventions: list[Effect] = field(repr=False)
    fitted: Probe | None = field(default=None, repr=False, compare=False, metadata=UNSAVED)
    decomposition: Decomposition | None = field(default=None, repr=False, compare=False, metadata=UNSAVED)
    channel_values: Tensor | None = field(default=None, repr=False, compare=False, metadata=UNSAVED)
    illustration: Illustration | None = field(default=None, repr=False, compare=False, metadata=UNSAVED)

    @property
    def asked(self) -> str:
        """The concept, with its cell and its label."""
        return concept_name(self.concept, self.cell, self.label)

    def summary(self) -> Parts:
        tests = self.interventions
        of_play = [test for test in tests if test.measure != "probe_output"]
        found = sum(test.verdict == CAUSAL for test in of_play)
        scores = [f"{name} {number(self.probe[key], '.3f')}" for key, name in SCORES.items() if key in self.probe]
        yield f"The probe for {self.asked} at {self.site} has {', '.join(scores) or 'no test scores'}."
        yield f"Against random interventions of the same size, {found} of {len(of_play)} tests of play are causal."
        title = f"Tests on {self.levels:,} levels, for at most {self.max_steps:,} steps, with 95% intervals"
        columns = ("intervention", "measure", "before", "after", "beyond random", "verdict")
        yield Table(title, columns, [_printed_row(test) for test in tests])
        yield "“Beyond random” is positive if the measure moved the way that use of the concept predicts."
        yield (
            f"The concept moves the probe's output by {self.gap:.3g}: {number(self.skip_share, '.1%')} came through "
            f"the skip path, and the rest from the eigenfilters of {self.gate} (residual {self.residual:.1e})."
        )
        yield (
            f"The probe's first singular component holds {self.explained_variance[0]:.0%} of its variance, "
            f"and {self.components_for_90} of {len(self.singular_values)} hold 90%."
        )

    def table(self) -> "DataFrame":
        """A row for each causal test, with the fields of its `Effect`."""
        from pandas import DataFrame

        rows = []
        for test in self.interventions:
            row: dict[str, Any] = {"intervention": test.intervention, "target": test.target, "measure": test.measure}
            for name in _ESTIMATES:
                row |= getattr(test, name).columns(name)
            rows.append(row | {"margin": test.margin, "verdict": test.verdict})
        return DataFrame(rows)

    def figures(self) -> Figures:
        figures: Figures = {"interventions": lambda: viz.plot_interventions(self.interventions)}
        found = self.decomposition
        shown = self.illustration
        if found is None or shown is None:
            return figures
        if shown.policies:
            figures["policy"] = lambda: viz.plot_policy(shown.policies)
        if shown.geometry.placed:
            figures["activations"] = lambda: viz.probes.plot_activations(self)
        return figures | {
            "singular_values": lambda: viz.probes.plot_singular_values(found),
            "spectra": lambda: viz.probes.plot_singular_spectra(self),
            "ranking": lambda: viz.probes.plot_ranking(found, k=_LISTED, by=self.rank_by),
        }

    def files(self) -> Files:
        return {} if self.fitted is None else {"probe.safetensors": self.fitted.save}


def _printed_row(test: Effect) -> list[str]:
    means = [number(each.mean, ".3f") for each in (test.baseline, test.treated)]
    name = intervention_name(test.intervention, test.target)
    return [name, test.measure.replace("_", " "), *means, estimate(test.excess, ".3f"), test.verdict]


def explain(
    agent: Network,
    probe: Probe,
    pairs: Sequence[Pair],
    *,
    k: int = 8,
    by: str = "contribution",
    label: str | None = None,
    patch_sites: Sequence[str] | None = None,
    strength: float | None = None,
    max_steps: int | None = None,
    seed: int = 0,
) -> Explanation:
    """Rank a probe's eigenfilters on the first half of `pairs`, and test them on the second.

    Args:
        agent: The bilinear agent that the probe was fitted to.
        probe: A probe of a block, a gate, a stage or fc.
        pairs: Mazes (with the concept, without), as from `Concept.contrasts`.
        k: How many eigenfilters to remove.
        by: Their ranking: contribution or importance.
        label: For a probe of classes, the class to explain.
        patch_sites: Sites to patch whole; by default the gate before the probe.
        strength: A factor on the steering vectors, by default 1. Only pairs that differ in having a cheese are steered.
        max_steps: Steps allowed in each maze. By default as in the run's own tests, or the game's timeout.
        seed: For the actions and the random controls.
    """
    if len(pairs) < 2 * causal.MIN_PAIRS:
        raise InputError(f"ranking and testing need {2 * causal.MIN_PAIRS} pairs of mazes or more, not {len(pairs)}")
    steered = causal.can_steer(pairs)
    check_settings(agent, steered=steered, k=k, by=by, patch_sites=patch_sites, strength=strength)
    max_steps = scenes.step_limit(agent, pairs[0][0], max_steps)
    reference, tested = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
    present, absent = (render(mazes) for mazes in zip(*reference, strict=True))
    found = decompose_probe(agent, probe, present, absent, label=label)

    playing: dict[str, Any] = {"label": label, "max_steps": max_steps, "seed": seed}
    effects = causal.removal(agent, probe, found, tested, k=k, by=by, **playing)
    effects += [causal.patching(agent, site, tested, seed=seed) for site in patch_sites or [found.gate]]
    effects += [causal.patching(agent, probe, tested, label=label, seed=seed)]
    if steered:
        strength = 1.0 if strength is None else strength
        effects += causal.steering(agent, probe, reference, tested, strength=strength, **playing)

    return Explanation(
        label=label,
        rank_by=by,
        levels=len(tested),
        max_steps=max_steps,
        interventions=effects,
        channel_values=eigen.decompose(agent, found.gate, torch.eye(found.channels.shape[1])).values,
        illustration=_illustration(agent, found, tested[0], k, by),
        **_of_probe(probe),
        **_of_decomposition(found, by),
    )


def _of_probe(probe: Probe) -> dict[str, Any]:
    cell = probe.source.get("cell")
    return {
        "fitted": probe,
        "concept": probe.source.get("concept"),
        "cell": cell and tuple(cell),
        "site": probe.site,
        "probe": probe.scores | {"ridge": probe.ridge, "seed": probe.source.get("seed")},
    }


def _of_decomposition(found: Decomposition, by: str) -> dict[str, Any]:
    top = found.top(_LISTED, by=by)
    return {
        "decomposition": found,
        "gate": found.gate,
        "singular_values": found.singular_values.tolist(),
        "explained_variance": found.explained_variance.tolist(),
        "components_for_90": found.components_for_90,
        "gap": found.gap,
        "skip_share": found.skip_share,
        "residual": found.residual,
        "spectra": found.spectra.values.tolist(),
        "eigenfilters": _listing(found, "contribution"),
        "eigenfilters_by_importance": _listing(found, "importance"),
        "overlap": eigen.overlap(top, top).tolist(),
    }


def check_settings(
    agent: Network, *, steered: bool, k: int, by: str, patch_sites: Sequence[str] | None, strength: float | None
) -> None:
    """Refuse bad options before the long work that comes ahead of their use."""
    check_range("the number of eigenfilters to remove", k, 1, 10**6)
    choice("ranking", by, RANKINGS)
    for site in patch_sites or ():
        choice("site", site, agent.sites)
    if strength is not None:
        check_range("strength", strength, -causal.MAX_STRENGTH, causal.MAX_STRENGTH)
        if not steered:
            raise InputError("`strength` is for steering, which needs mazes with a cheese and without, as in cheese_at")


def _listing(found: Decomposition, by: str) -> list[Eigenfilter]:
    return [
        Eigenfilter(
            component=j,
            term=i,
            value=float(found.spectra.values[j, i]),
            importance=float(found.importance[j, i]),
            contribution=float(found.contributions[j, i]),
        )
        for j, i in found.ranking(by)[:_LISTED].tolist()
    ]


def _illustration(agent: Network, found: Decomposition, pair: Pair, k: int, by: str) -> Illustration:
    frames = render(pair)
    first = found.spectra[0]
    written = first.contributions(eigen.layer_input(agent, found.gate, frames)).view(2, -1, *found.positions.shape[1:])
    signs = {"positive": first.values, "negative": -first.values}
    maps = {name: written[:, values.argmax()] for name, values in signs.items() if values.max() > 0}

    present, absent = pair
    if not isinstance(present, Maze):
        return Illustration(frames, maps, {}, geometry_of(agent))
    edited = causal.without(agent, found, causal.top_terms(found, k, by))
    policies = {
        "with the concept": policy_map(agent, present),
        f"with it, top {k} removed": policy_map(edited, present),
        "without": policy_map(agent, absent),
    }
    return Illustration(frames, maps, policies, geometry_of(agent), (present.landmarks, absent.landmarks))
