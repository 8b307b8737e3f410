"""What an attribution returns."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped
from typing_extensions import Self

from bimpala import viz
from bimpala.display import Parts, Table, number
from bimpala.dual.kinds import Facts, Kinds, fact_names, find_kinds, step_facts, with_facts
from bimpala.dual.samples import RecordedSamples
from bimpala.dual.tables import Scores
from bimpala.envs.geometry import WHOLE_FRAME, Geometry
from bimpala.errors import InputError, choice
from bimpala.results import UNSAVED, Figures, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESIDUAL_FLOOR = 1e-6
_LISTED = 3  # samples at each end, in an answer's summary
_JSON_KEYS = {"supporting": "top", "saved_kinds": "kinds"}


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
    level: Any = None
    step: Any = None
    action: Any = None
    advantage: Any = None
    frame: Shaped[np.ndarray, "..."] | None = field(default=None, repr=False, metadata=UNSAVED)
    shown: np.ndarray | None = field(default=None, repr=False, metadata=UNSAVED)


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
class Verification:
    """How the quantity changed when samples were dropped, against a replay that dropped none.

    Attributes:
        dropped: How many samples `top` left out. Where levels or episodes were named, each control leaves out as many
            whole ones, which have other numbers of samples.
        predicted: Minus the scores of the top samples: the change if nothing else had adapted.
        top: The change without the samples of highest score, or without those that were named.
        attention: The change without those of highest raw attention, where the question has any.
        random: The change without random samples, for each trial.
    """

    label: str
    dropped: int
    predicted: float
    top: float
    attention: float | None
    random: tuple[float, ...]

    def as_table(self) -> Table:
        changes = {"highest score": self.top, "highest score, as the scores predict": self.predicted}
        if self.attention is not None:
            changes["highest raw attention"] = self.attention
        changes |= {f"random, trial {i + 1}": change for i, change in enumerate(self.random)}
        rows = [(name, number(change, "+.4g")) for name, change in changes.items()]
        title = f"Trained again on the same experience, without {self.dropped:,} samples"
        return Table(title, ("dropped", "change"), rows)


@dataclass(frozen=True)
class Carrier:
    """An eigenvector of `fc`, and a behaviour once its term is taken out of an action's logit."""

    action: str
    index: int
    without: float


@dataclass(frozen=True)
class Attribution(Result):
    """One query's answer: output ≈ base + attributed + unattributed, each computed independently.

    Attributes:
        output: The quantity, from the weights at the end of the covered steps.
        base: The quantity at their start, with weight decay and carried-in momentum.
        attributed: The sum of all samples' scores.
        residual: |output − base − attributed − unattributed| / max(|output − base|, 10⁻⁶).
        cancellation: Σ|score| / |Σ score|, over samples.
        shown: The share of Σ|score| that `supporting` and `opposing` hold.
        samples: How many samples were scored.
        supporting: The samples of highest score.
        opposing: Those of lowest score.
        attended: Those of highest raw attention.
        totals: Scores by `layer` and, under PPO, by `action`, sign of `advantage`, `level` and `episode` (the id of
            its first sample). The last two hold only the highest and the lowest.
        drift: Under replay, the largest distance of a replayed segment's end from its snapshot, over its length.
        actions: Under PPO in ProcGen, what each action does, by its number.
        inputs: What each number of an observation is called, if they have names.
        geometry: Where the samples' `where` lies in their frames.
        attention_map: With `maps=True`, under PPO.
        unattributed: What changes that belong to no sample did, and `causes` what they were and when they came.
        sources: With credit for rewards, the parts of `attributed` that are due to the `rewards`, the `critic`, the
            `baseline`, the `value_loss`, the `entropy` and any `extra_loss`. Otherwise `no_credit` says why not.
        query: Where the frame that was asked about is from, in words. The command fills in this and all below.
        query_frame: What to draw for that frame.
        verification: What training again without the top samples did.
        eigenvectors: For a behaviour, the terms of `fc` without which it is lowest.
        saved_kinds: The kinds of level that the command found. A loaded answer has these, and no table.
        step_kinds: Likewise, the kinds of step.
        terms: The credit of each term of the reward, where `info` has them.
    """

    COMMAND = "attribute"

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
    totals: dict[str, dict[Any, float]] = field(repr=False)
    timeline: Timeline = field(repr=False)
    actions: tuple[str, ...] = field(default=(), repr=False)
    inputs: tuple[str, ...] = field(default=(), repr=False)
    geometry: Geometry = field(default=WHOLE_FRAME, repr=False)
    unattributed: float = 0.0
    causes: tuple[str, ...] = ()
    sources: dict[str, float] | None = None
    no_credit: str | None = field(default=None, repr=False)
    attention_map: AttentionMap | None = field(default=None, repr=False, metadata=UNSAVED)
    query: str = ""
    query_frame: np.ndarray | None = field(default=None, repr=False, compare=False, metadata=UNSAVED)
    verification: Verification | None = field(default=None, repr=False)
    eigenvectors: tuple[Carrier, ...] | None = field(default=None, repr=False)
    saved_kinds: Kinds | None = field(default=None, repr=False)
    step_kinds: Kinds | None = field(default=None, repr=False)
    terms: dict[str, float] | None = field(default=None, repr=False)
    _scores: Scores | None = field(default=None, repr=False, compare=False, metadata=UNSAVED)

    @property
    def title(self) -> str:
        return f"{self.label} {self.query}".strip()

    def table(self, by: str | Sequence[str] = "level", *, facts: bool = True) -> pd.DataFrame:
        """All the scores. The column `score` sums to `attributed`, and `credit` to `sources["rewards"]`.

        An episode's `return` is the sum over every step that was played of it, scored or not, and is empty if some of
        those rewards are not known. A level's is the mean of its episodes'.

        Args:
            by: A row for each `level`, `episode` or `sample`; for each span of `time`; or for each value of any
                column of the table by sample, or of a list of them.
            facts: Add the environment's facts about each row's level and, by sample, about its step. For those, a
                PPO run's games are played again, unless a replay has noted them.
        """
        samples = self._kept.samples
        if by == "time" and isinstance(samples, RecordedSamples) and "time" not in samples.columns:
            return pd.DataFrame({"time": self.timeline.edges[:-1], "score": self.timeline.score})
        return self._kept.table(by, facts)

    def found_kinds(self, facts: Facts | None = None, *, by: str = "level", signal: str | None = None) -> Kinds | None:
        """The kinds of level or of step behind this answer, which print as tables. None if there are no facts.

        Args:
            facts: Your own about levels, beside the environment's: a table with a `level` column, or a function from
                a list of levels to a dict of columns.
            by: `level`, or `sample` for kinds of step. `dual.find_kinds` says how they differ.
            signal: The column to sum. By default `score`, or for steps `credit` where there is any.
        """
        by = choice("kind of row", by, ("level", "sample"))
        saved = self.saved_kinds if by == "level" else self.step_kinds
        if saved and self._scores is None and facts is None and signal in (None, saved.signal):
            return saved
        table = self._kept.with_facts() if by == "level" else self.table("sample")
        if table is None:
            return None
        table = with_facts(table, facts)
        if not (fact_names(table) if by == "level" else step_facts(table)):
            return None
        return find_kinds(table, by=by, signal=signal or ("credit" if by == "sample" and self.sources else "score"))

    def kinds(self, facts: Facts | None = None, *, by: str = "level", signal: str | None = None) -> pd.DataFrame:
        """`found_kinds` as a table, the most opposing first. It has no rows if no kind stands out.

        Args:
            facts: As for `found_kinds`.
            by: Likewise.
            signal: Likewise.
        """
        if (found := self.found_kinds(facts, by=by, signal=signal)) is None:
            raise InputError(f"there are no facts about these {by}s: give some as `facts`, or record them as columns")
        return found.table()

    @property
    def _kept(self) -> Scores:
        if self._scores is None:
            raise InputError("this answer has no table: it was loaded or pickled, or made with tables=False")
        return self._scores

    def summary(self) -> Parts:
        """The answer, in a screen. `details` has the rest."""
        yield from self.account(self.saved_kinds or (self.found_kinds() if self._scores else None))

    def account(self, kinds: Kinds | None, by_level: bool = False) -> Parts:
        """The summary, with these kinds of level.

        Args:
            kinds: Those to speak of.
            by_level: List levels in place of samples, if the samples have any.
        """
        yield f"Training moved {self.title} from {self.base:+.4g} to {self.output:+.4g}."
        yield from (found.sentence() for found in (self.step_kinds, kinds) if found)
        if self.sources:
            yield f"The change is due to: {_named(self.sources)}."
        if self.terms:
            yield f"The rewards' part, by their terms: {_named(self.terms)}."
        yield self._ends(_LISTED, by_level)
        yield f"The scores of {self.samples:,} samples add up to {self.attributed:+.4g} (residual {self.residual:.1e})."
        if self.unattributed:
            yield f"Another {self.unattributed:+.3g} is no sample's: {'; '.join(self.causes)}."
        if self.coverage.first or self.coverage.first_update or self.coverage.last < self.coverage.total:
            yield self.coverage.in_words()
        if self.verification:
            yield self.verification.as_table()

    def details(self, listed: int = 10, by_level: bool = False) -> Parts:
        """What the summary leaves out.

        Args:
            listed: How many samples to list at each end.
            by_level: List levels in their place, if the samples have any.
        """
        terms = {"output": self.output, "base": self.base, "attributed": self.attributed}
        if self.unattributed:
            terms["unattributed"] = self.unattributed
        cells = [*(number(value, "+.6g") for value in terms.values()), number(self.residual, ".1e")]
        yield Table(self.title, (*terms, "relative residual"), [cells])
        yield self._ends(listed, by_level)
        yield f"Scores cancel: their sizes add up to {number(self.cancellation, ',.0f')} times their sum."
        yield from (table for kinds in (self.saved_kinds, self.step_kinds) if kinds for table in kinds.tables())
        if self.eigenvectors:
            rows = [(f"eigenvector {e.index} of {e.action}", f"{e.without:+.3f}") for e in self.eigenvectors]
            yield Table("With one eigenvector of fc taken out of an action's logit", ("without", "behaviour"), rows)
        yield from self._totals_in_words()
        if self.no_credit:
            yield f"There is no credit for rewards: {self.no_credit}."
        drift = "" if self.drift is None else f" Replay drift: {self.drift:.1e}."
        yield self.coverage.in_words() + drift

    def _ends(self, listed: int, by_level: bool) -> Table:
        if not by_level or "level" not in self.totals:
            samples = self.supporting[:listed] + self.opposing[:listed][::-1]
            return _listing("The samples that raised and lowered it most", samples, self.actions)
        levels = list(self.totals["level"].items())
        raised = [(level, score) for level, score in levels[:listed] if score > 0]
        lowered = [(level, score) for level, score in levels[-listed:] if score < 0]
        rows = [(level, f"{score:+.4g}") for level, score in raised + lowered]
        return Table("The levels that raised and lowered it most", ("level", "score"), rows)

    def _totals_in_words(self) -> Parts:
        by_action: dict[Any, float] = defaultdict(float)
        for action, total in self.totals.get("action", {}).items():
            by_action[self.actions[action] if self.actions else action] += total
        for key, totals in (self.totals | {"action": by_action}).items():
            words = [f"{name} {total:+.3g}" for name, total in sorted(totals.items(), key=lambda item: -item[1])]
            if key in ("level", "episode") and len(words) > 6:
                words = [*words[:3], "…", *words[-3:]]
            if len(words) > 1:
                yield f"By {key}: {', '.join(words)}"

    def figures(self) -> Figures:
        """`frames`, `kinds`, `step_kinds` and `timeline`. A loaded answer has no frames, and so lacks the first."""
        figures: Figures = {}
        if self._scores is not None or self._has_frames():
            figures["frames"] = lambda: viz.plot_samples(self, self.query_frame)
        if kinds := self.saved_kinds:
            figures["kinds"] = lambda: viz.plot_kinds(kinds, self.title)
        if of_steps := self.step_kinds:
            figures["step_kinds"] = lambda: viz.plot_kinds(of_steps, self.title)
        figures["timeline"] = lambda: viz.plot_timeline(self)
        return figures

    def plot(self, name: str | None = None) -> "Figure":
        """The training frames that raised and lowered it most; without frames, how it built up over training.

        Args:
            name: Another of the `figures`.
        """
        return super().plot(name or ("frames" if self._has_frames() else "timeline"))

    def _has_frames(self) -> bool:
        return any(sample.frame is not None for sample in self.supporting + self.opposing)

    def to_json(self) -> dict[str, Any]:
        return {_JSON_KEYS.get(name, name): value for name, value in super().to_json().items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        renamed = {name: data.get(key) for name, key in _JSON_KEYS.items()}
        totals = {by: each if by == "layer" else _by_number(each) for by, each in data["totals"].items()}
        return super().from_json({**data, **renamed, "totals": totals})


def _named(parts: Mapping[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {part:+.3g}" for name, part in parts.items())


def _by_number(totals: Mapping[str, float]) -> dict[Any, float]:
    """JSON has made text of the numbers of actions, levels and episodes."""
    return {int(name) if name.removeprefix("-").isdecimal() else name: total for name, total in totals.items()}


def _listing(title: str, samples: Sequence[Sample], actions: Sequence[str]) -> Table:
    """Samples, with what is known of them. `actions` names each action, if they have names."""

    def details(sample: Sample) -> dict[str, object]:
        return {
            "attention (σ)": None if sample.attention is None else f"{sample.attention:+.1f}",
            "level": sample.level,
            "episode step": sample.step,
            "action": actions[sample.action] if actions else sample.action,
            "advantage": f"{sample.advantage:+.2f}" if isinstance(sample.advantage, float) else sample.advantage,
        }

    known = [name for name, value in details(samples[0]).items() if value is not None] if samples else []
    rows = []
    for sample in samples:
        scores = [f"{sample.id:,}", number(sample.score, "+.4g")]
        rows.append([*scores, *(str(details(sample)[name]) for name in known)])
    return Table(title, ("environment step" if actions else "sample", "score", *known), rows)
