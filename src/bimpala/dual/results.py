"""What an attribution returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int, UInt8

from bimpala import viz
from bimpala.display import Parts, Shown, Table, number
from bimpala.dual.kinds import NO_FACTS, Facts, Kinds, fact_names, find_kinds, with_facts
from bimpala.envs.geometry import WHOLE_FRAME, Geometry
from bimpala.errors import InputError

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from bimpala.dual.tables import Scores

RESIDUAL_FLOOR = 1e-6
_LISTED = 5  # samples at each end, in an answer's summary


@dataclass(frozen=True)
class Sample:
    """One training sample, summed over the passes in which it was used.

    Attributes:
        id: As the batch gave it. Under PPO, the environment step at which it was collected.
        score: How much it moved the quantity asked about.
        attention: Its raw attention xₜ·x, averaged over its passes and standardised over all samples.
        where: The score by place in the frame, on a grid of at most 16 × 16: for a convolution, and with `maps`
            for `fc`.
        step: Under PPO, its step within the episode; `level`, `action`, `advantage` and `frame` go with it. From
            `record`, they are the columns of those names, `episode_step` and `observation`.
        shown: What to draw for `frame`: the environment's rendering of that moment, where it has one.
    """

    id: int
    score: float
    attention: float | None = None
    where: Float[np.ndarray, "h w"] | None = field(default=None, repr=False)
    level: int | None = None
    step: int | None = None
    action: int | None = None
    advantage: float | None = None
    frame: UInt8[np.ndarray, "64 64 3"] | None = field(default=None, repr=False, metadata={"unsaved": True})
    shown: np.ndarray | None = field(default=None, repr=False, metadata={"unsaved": True})


@dataclass(frozen=True)
class Coverage:
    """The part of training that an answer accounts for. Whatever came before it is in the base.

    Attributes:
        first, last, total: Environment steps under PPO, and otherwise optimiser steps, as `unit` says.
        share: Of the layers' change over all training, the part made in these steps: ⟨ΔW here, ΔW all⟩ / ‖ΔW all‖².
            NaN if the weights with which training began are not known.
        optimiser_steps: The same range. Under PPO it may begin partway through the passes over its first samples.
    """

    first: int
    last: int
    total: int
    unit: str
    share: float
    optimiser_steps: tuple[int, int] | None = None

    @property
    def first_update(self) -> int:
        return self.optimiser_steps[0] if self.optimiser_steps else 0

    def in_words(self) -> str:
        share = "an unknown share" if math.isnan(self.share) else f"{self.share:.1%}"
        partly = self.first_update and self.unit != "optimiser steps"
        since = f", from optimiser step {self.first_update:,} on" if partly else ""
        return (
            f"Covers {self.unit} {self.first:,} to {self.last:,} of {self.total:,}{since}, "
            f"which made {share} of the weight change."
        )


@dataclass(frozen=True)
class Timeline:
    """Training in at most 100 spans, in the unit of the answer's coverage.

    Attributes:
        edges: Where the spans begin and end.
        score: The total score in each span.
        attention: The mean raw attention in each span, and `attention_spread` its standard deviation.
        measured_at, measured: The quantity itself, computed from the weights that the history stores.
    """

    edges: Int[np.ndarray, " span+1"]
    score: Float[np.ndarray, " span"]
    attention: Float[np.ndarray, " span"] | None
    attention_spread: Float[np.ndarray, " span"] | None
    measured_at: Int[np.ndarray, " point"]
    measured: Float[np.ndarray, " point"]


@dataclass(frozen=True)
class AttentionMap:
    """The training samples, by the action taken and by the span of environment steps in which they were played.

    Attributes:
        attention: The mean of xₜ·x, between a sample's input to the layer and the query's. NaN where there is none.
        cosine: The same for inputs of length one, so that large inputs do not drown the rest.
        score: The total.
    """

    edges: Int[np.ndarray, " span+1"]
    actions: tuple[str, ...]
    attention: Float[np.ndarray, "action span"]
    cosine: Float[np.ndarray, "action span"]
    score: Float[np.ndarray, "action span"]


@dataclass(frozen=True)
class Attribution(Shown):
    """One query's answer: output ≈ base + attributed + unattributed, each computed independently.

    Attributes:
        output: The quantity, from the weights at the end of the covered steps.
        base: The quantity at their start, with weight decay and carried-in momentum.
        attributed: The sum of all samples' scores.
        residual: |output − base − attributed − unattributed| / max(|output − base|, 10⁻⁶).
        cancellation: Σ|score| / |Σ score|, over samples.
        shown: The share of Σ|score| that `supporting` and `opposing` hold.
        samples: How many samples were scored.
        supporting, opposing, attended: The samples of highest score, lowest score and highest raw attention.
        totals: Scores by `layer` and, under PPO, by `action`, sign of `advantage`, `level` and `episode` (the id of
            its first sample). The last two hold only the highest and the lowest.
        drift: Under replay, the largest distance of a replayed segment's end from its snapshot, over its length.
        actions: Under PPO in ProcGen, what each action does, by its number.
        geometry: Where the samples' `where` lies in their frames.
        attention_map: With `maps=True`, under PPO.
        unattributed: What changes that belong to no sample did, and `causes` what they were and when they came.
    """

    label: str
    output: float
    base: float
    attributed: float
    residual: float
    cancellation: float
    shown: float
    samples: int
    coverage: Coverage
    drift: float | None
    supporting: tuple[Sample, ...] = field(repr=False)
    opposing: tuple[Sample, ...] = field(repr=False)
    attended: tuple[Sample, ...] = field(repr=False)
    totals: dict[str, dict[str | int, float]] = field(repr=False)
    timeline: Timeline = field(repr=False)
    actions: tuple[str, ...] = field(default=(), repr=False)
    geometry: Geometry = field(default=WHOLE_FRAME, repr=False)
    unattributed: float = 0.0
    causes: tuple[str, ...] = ()
    attention_map: AttentionMap | None = field(default=None, repr=False)
    _scores: "Scores | None" = field(default=None, repr=False, compare=False)

    def table(self, by: str = "level", *, facts: bool = True) -> "pandas.DataFrame":
        """All the scores, with a row for each `level`, `episode` or `sample`. Its `score` sums to `attributed`.

        A level's `return` is the mean of its episodes', counting only covered steps. With `facts`, the environment
        adds columns about each row's level.
        """
        return self._kept.table(by, facts)

    def kinds(self, facts: "Facts | None" = None) -> "pandas.DataFrame":
        """The kinds of level that stand out, the most opposing first. It has no rows if none does.

        Args:
            facts: Your own, beside the environment's: a table with a `level` column, or a function from a list of
                levels to a dict of columns.
        """
        if (found := self.found_kinds(facts)) is None:
            raise InputError(NO_FACTS)
        return found.table()

    def found_kinds(self, facts: "Facts | None" = None) -> Kinds | None:
        """The same as two lists, which print as tables and a sentence. None if the levels have no facts."""
        if (table := self._kept.with_facts()) is None:
            return None
        table = with_facts(table, facts)
        return find_kinds(table) if fact_names(table) else None

    @property
    def _kept(self) -> "Scores":
        if self._scores is None:
            raise InputError("this answer has no table: it was pickled, or made with tables=False")
        return self._scores

    def summary(self) -> Parts:
        yield account(self.label, self.output, self.base, self.attributed, self.unattributed, self.residual)
        yield listing("Raised it most", self.supporting[:_LISTED], self.actions)
        yield listing("Lowered it most", self.opposing[:_LISTED], self.actions)
        times = number(self.cancellation, ",.0f")
        yield f"Scores cancel: over {self.samples:,} samples Σ|score| is {times}× their sum."
        yield from (f"Unattributed: {cause}." for cause in self.causes)
        if self._scores is not None and (kinds := self.found_kinds()):
            yield kinds.sentence()
        yield self.coverage.in_words()

    def plot(self) -> "Figure":
        """The training frames that raised and lowered it most; without frames, how it built up over training."""
        if any(sample.frame is not None for sample in (*self.supporting, *self.opposing)):
            return viz.plot_samples(self)
        return viz.plot_timeline(self)


def account(title: str, output: float, base: float, attributed: float, unattributed: float, residual: float) -> Table:
    terms = {"output": output, "base": base, "attributed": attributed}
    if unattributed:
        terms["unattributed"] = unattributed
    cells = [*(number(value, "+.6g") for value in terms.values()), number(residual, ".1e")]
    return Table(title, (*terms, "relative residual"), [cells])


def listing(title: str, samples: Sequence[Sample], actions: Sequence[str]) -> Table:
    """Samples, with what is known of them. `actions` names each action, if they have names."""

    def details(sample: Sample) -> dict[str, object]:
        return {
            "level": sample.level,
            "episode step": sample.step,
            "action": sample.action if sample.action is None or not actions else actions[sample.action],
            "advantage": None if sample.advantage is None else number(sample.advantage, "+.2f"),
        }

    known = [name for name, value in details(samples[0]).items() if value is not None] if samples else []
    rows = []
    for sample in samples:
        scores = [f"{sample.id:,}", number(sample.score, "+.4g"), number(sample.attention, "+.1f")]
        rows.append([*scores, *(str(details(sample)[name]) for name in known)])
    is_from_ppo = len(known) == 4
    return Table(title, ("environment step" if is_from_ppo else "sample", "score", "attention (σ)", *known), rows)
