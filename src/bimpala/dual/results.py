"""What an attribution returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int, UInt8

from bimpala.errors import InputError
from bimpala.geometry import WHOLE_FRAME, Geometry

if TYPE_CHECKING:
    import pandas

    from bimpala.dual.tables import Scores

RESIDUAL_FLOOR = 1e-6


@dataclass(frozen=True)
class Sample:
    """One training sample, summed over the passes in which it was used.

    Attributes:
        id: As the batch gave it. Under PPO, the environment step at which it was collected.
        score: How much it moved the quantity asked about.
        attention: Its raw attention xₜ·x, averaged over its passes and standardised over all samples.
        where: The score by place in the frame, on a grid of at most 16 × 16: for a convolution, and with `maps`
            for `fc`.
        step: Under PPO, its step within the episode; `level`, `action`, `advantage` and `frame` go with it.
    """

    id: int
    score: float
    attention: float | None = None
    where: Float[np.ndarray, "h w"] | None = field(default=None, repr=False)
    level: int | None = None
    step: int | None = None
    action: int | None = None
    advantage: float | None = None
    frame: UInt8[np.ndarray, "64 64 3"] | None = field(default=None, repr=False)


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
class Attribution:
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
        if self._scores is None:
            raise InputError("this answer has no table: it was pickled, or made with tables=False")
        return self._scores.table(by, facts)
