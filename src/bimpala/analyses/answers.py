"""What the command `attribute` found: its numbers, and those in words."""

import shlex
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from bimpala.analyses.behaviours import Reach
from bimpala.analyses.cure import Cure
from bimpala.analyses.numbers import OPTIONAL, Finding, Numbers
from bimpala.display import Parts, Table, estimate, number
from bimpala.display.words import span
from bimpala.dual import Attribution, Kinds, Sample, Verification
from bimpala.dual.results import Coverage, Timeline, account, listing
from bimpala.envs.geometry import WHOLE_FRAME, Geometry

if TYPE_CHECKING:
    from pandas import DataFrame

DRAWN_QUERIES = 4
_NUMBERED = ["", *(f"-{i}" for i in range(DRAWN_QUERIES))]
_ASKING = ("site", "level", "step", "seed", "image", "action", "versus", "channel", "direction", "at", "behaviour")
_TESTING = ("levels", "kind", "failed", "visited", "max_steps")
_CLEAR_LEAN = 0.2  # of `corner`; nearer to 0, a mouse is lost more than it leans
_UNTESTED = "A kind says where the scores lie. Only training on it shows whether it is a cure."
_BEHAVIOURS = {
    "return": "“return” is the policy gradient's estimate of the mean return, from episodes that the final agent "
    "played. For that agent it is the return itself. For earlier weights it is an extrapolation.",
    "shortest_path": "“shortest_path” is the probability of the right move, in the cells on the way from the mouse's "
    "start to the cheese.",
    "corner": "In cells of unseen mazes where the way to the top-right corner and the way to the cheese part, “corner” "
    "is the probability of the move towards the corner, less that of the move towards the cheese. It is +1 for a mouse "
    "that always runs to the corner, −1 for one that always seeks the cheese, and 0 for random moves.",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The command's options, as far as they decide the answer."""

    site: str
    seed: int
    action: str | int | None
    versus: str | int | None
    channel: int | None
    centred: bool
    direction: str | None
    level: list[int] | None
    step: list[int] | None
    image: list[str] | None
    eigenvalue: list[int] | None
    behaviour: str | None = field(default=None, metadata=OPTIONAL)
    levels: int | None = field(default=None, metadata=OPTIONAL)
    kind: str | None = field(default=None, metadata=OPTIONAL)
    failed: bool | None = field(default=None, metadata=OPTIONAL)
    visited: bool | None = field(default=None, metadata=OPTIONAL)
    max_steps: int | None = field(default=None, metadata=OPTIONAL)
    facts: str | None = field(default=None, metadata=OPTIONAL)
    replay: bool
    steps: tuple[int, int] | None
    top: int
    verify: float | None
    at: int | None


@dataclass(frozen=True)
class Carrier:
    """An eigenvector of `fc`, and the behaviour once its term is taken out of an action's logit."""

    action: str
    index: int
    without: float


@dataclass(frozen=True, kw_only=True)
class Query:
    """A `dual.Attribution` without its frames. `top` is its `supporting`, and `query` says which frame was asked."""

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
    opposing: tuple[Sample, ...]
    attended: tuple[Sample, ...]
    totals: dict[str, dict[Any, float]]
    timeline: Timeline
    actions: tuple[str, ...] = ()
    geometry: Geometry = WHOLE_FRAME
    unattributed: float = 0.0
    causes: tuple[str, ...] = ()
    top: tuple[Sample, ...]
    query: str
    verification: Verification | None = None
    eigenvectors: list[Carrier] | None = field(default=None, metadata=OPTIONAL)
    kinds: Kinds | None = field(default=None, metadata=OPTIONAL)

    @staticmethod
    def of(answer: Attribution, place: str) -> "Query":
        return Query(
            label=answer.label,
            output=answer.output,
            base=answer.base,
            attributed=answer.attributed,
            residual=answer.residual,
            cancellation=answer.cancellation,
            shown=answer.shown,
            samples=answer.samples,
            coverage=answer.coverage,
            drift=answer.drift,
            opposing=answer.opposing,
            attended=answer.attended,
            totals=answer.totals,
            timeline=answer.timeline,
            actions=answer.actions,
            geometry=answer.geometry,
            unattributed=answer.unattributed,
            causes=answer.causes,
            top=answer.supporting,
            query=place,
        )

    @property
    def title(self) -> str:
        return f"{self.label} {self.query}".strip()

    @property
    def levels(self) -> list[tuple[int, float]]:
        """The levels at both ends with their scores, the highest first."""
        return [(int(level), score) for level, score in self.totals.get("level", {}).items()]


@dataclass(frozen=True, kw_only=True)
class Attributed(Query, Numbers):
    """Every query's answer. The first one's fields are also this one's."""

    COMMAND = "attribute"
    PICTURES = ("levels", *(f"{name}{suffix}" for suffix in _NUMBERED for name in ("frames", "kinds", "timeline")))

    queries: list[Query]
    settings: Settings
    weights: str
    run: str = "RUN"
    by: str = "level"
    table_file: str | None = field(default=None, metadata={"key": "table"})
    environment: str | None = None
    tested: str | None = field(default=None, metadata=OPTIONAL)
    reach: list[Reach] | None = field(default=None, metadata=OPTIONAL)
    cures: list[Cure] | None = field(default=None, metadata=OPTIONAL)

    def summary(self) -> Parts:
        if self.table_file:
            yield f"All the scores, by {self.by}, are in {self.table_file}\n"
        if self.tested:
            yield f"Asked of {self.tested}.\n"
        for query in self.queries:
            yield account(query.title, query.output, query.base, query.attributed, query.unattributed, query.residual)
            yield from self._ends(query)
            yield from _totals(query)
            yield (
                f"Scores cancel: over {query.samples:,} samples Σ|score| is {number(query.cancellation, ',.0f')}× "
                f"their sum, and {self._share_listed(query)} of it."
            )
            yield from (f"Unattributed: {cause}." for cause in query.causes)
            yield self._coverage(query)
            if query.verification:
                yield _verified(query.verification)
            yield from self._reach()
            yield ""
            if query.kinds:
                yield from query.kinds.summary()
                if self.cures:
                    yield _UNTESTED
                yield from (f"{cure.in_words()}:\n  {cure.command}" for cure in self.cures or ())
                yield ""

    def table(self) -> "DataFrame":
        """The samples at both ends of each query. All the scores are in `result[i].table()`, or in --table."""
        from pandas import DataFrame

        return DataFrame(
            {
                "query": query.title,
                "end": end,
                "sample": sample.id,
                "score": sample.score,
                "attention": sample.attention,
                "level": sample.level,
                "episode_step": sample.step,
                "action": sample.action,
                "advantage": sample.advantage,
            }
            for query in self.queries
            for end, samples in (("supporting", query.top), ("opposing", query.opposing))
            for sample in samples
        )

    def finding(self) -> Finding | None:
        """The report shows only behaviours."""
        if (name := self.settings.behaviour) is None:
            return None
        what = f"the estimate of “{name}”" if self.reach is not None else f"“{name}”"
        sentence = f"{self._part()} moved {what} from {round(self.base, 2) + 0.0:+.2f} to {self.output:+.2f}"
        if self.tested:
            sentence += f", on {self.tested}"
        if self.kinds and self.kinds.stand_out:
            sentence += f". {self.kinds.sentence().removesuffix('.')}"
        elif self.levels and self.levels[0][1] > 0 > self.levels[-1][1]:
            first, most = self.levels[0]
            last, least = self.levels[-1]
            sentence += f": level {first} raised it most ({most:+.2f}), and level {last} lowered it most ({least:+.2f})"
        if name.lower() == "corner" and abs(self.output) > _CLEAR_LEAN and self._is_of_the_last_agent():
            ways = ["the top-right corner", "the cheese"][:: 1 if self.output > 0 else -1]
            sentence = (
                f"Where the two ways part, the mouse heads for {ways[0]} more often than for {ways[1]}. {sentence}"
            )
        meaning = f"“{name}” is the mean of a measure of the agent's outputs, over many frames."
        scores = (
            "A level's score is how far training on it moved that number. All the scores add up to the change, to "
            f"within {max(self.residual, 1e-4):.2%}. Many cancel, so one level's can be larger than the change itself."
        )
        details = {"": [_BEHAVIOURS.get(name.lower(), meaning), scores]}
        if self.kinds and not self.kinds.stand_out:
            details[""].append(self.kinds.sentence())
        if self.reach:
            details["How far the estimate holds"] = [self._reach_in_words()]
        if self.cures:
            details["What to train on"] = [f"{cure.in_words()}: `{cure.command}`" for cure in self.cures]
            details["What to train on"].append(_UNTESTED)
        if self.eigenvectors:
            each = "; ".join(f"eigenvector {c.index} of “{c.action}”, {c.without:+.2f}" for c in self.eigenvectors)
            details["The eigenvectors that carry it"] = [
                f"Taking one eigenvector's term out of an action's logit changes it from {self.output:+.2f}. These "
                f"leave it lowest, at the value given: {each}."
            ]
        if check := self.verification:
            details["Trained again on the same experience"] = [
                f"Without the {check.dropped:,} samples of highest score, it changes by {check.top:+.3f}. Without as "
                f"many random ones, it changes by {span(check.random, '+.3f')}."
            ]
        return Finding(f"The training levels behind “{name}”", f"{sentence}.", details)

    def _is_of_the_last_agent(self) -> bool:
        return self.coverage.last >= self.coverage.total

    def is_of_all_training(self) -> bool:
        """Whether the scores cover every step and every layer."""
        return self._part() == "Training"

    def _part(self) -> str:
        """The training that the scores cover, as the subject of a sentence."""
        covered = self.coverage
        words = "Training"
        if covered.first or covered.first_update or not self._is_of_the_last_agent():
            words += f" over {covered.unit} {covered.first:,} to {covered.last:,} of {covered.total:,}"
        if self.settings.site.strip().lower() != "network":
            words += f", through the layer {self.settings.site} alone,"
        return words

    def _reach(self) -> Parts:
        if self.reach:
            rows = [(f"{each.step:,}", f"{each.estimate:.3f}", estimate(each.played, ".3f")) for each in self.reach]
            yield Table("The return of earlier agents", ("environment step", "estimate", "played [95% interval]"), rows)
            yield self._reach_in_words()

    def _reach_in_words(self) -> str:
        held = list(takewhile(lambda each: each.played.low <= each.estimate <= each.played.high, self.reach or ()))
        words = "The estimate is the final agent's return, and has its gradient. "
        if not held:
            return (
                words + "It misses the return of the latest earlier agent tried, so only late scores are in its units."
            )
        words += f"It is within the interval of the played return back to step {held[-1].step:,}"
        return words + ("." if held == self.reach else "; scores of earlier steps are an extrapolation.")

    def _listed_levels(self, query: Query) -> dict[str, list[tuple[int, float]]]:
        top = self.settings.top
        return {
            "raised": [(level, score) for level, score in query.levels[:top] if score > 0],
            "lowered": [(level, score) for level, score in query.levels[::-1][:top] if score < 0],
        }

    def _share_listed(self, query: Query) -> str:
        if not (self.settings.behaviour and query.levels):
            return f"those listed hold {number(query.shown, '.2%')}"
        held = sum(abs(score) for levels in self._listed_levels(query).values() for _, score in levels)
        size = query.cancellation * abs(query.attributed)
        return f"the scores of the levels listed come to {number(held / size if size else None, '.2%')}"

    def _ends(self, query: Query) -> Parts:
        if self.settings.behaviour and query.levels:
            for verb, levels in self._listed_levels(query).items():
                rows = [(level, f"{score:+.4g}") for level, score in levels]
                yield Table(f"The levels that {verb} it most", ("level", "score"), rows)
        else:
            yield listing("Raised it most", query.top, query.actions)
            yield listing("Lowered it most", query.opposing, query.actions)
        if query.eigenvectors:
            carriers = [(f"{each.index} of {each.action}", f"{each.without:+.3f}") for each in query.eigenvectors]
            title = "With one eigenvector of fc taken out of an action's logit"
            yield Table(title, ("eigenvector", "behaviour"), carriers)

    def _coverage(self, query: Query) -> str:
        covered = query.coverage.in_words()
        if query.drift is not None:
            return f"{covered} Replay drift: {query.drift:.1e}."
        if query.coverage.first or query.coverage.first_update:
            return f"{covered} Earlier steps are in the base; to score them too: {self._replay_command()}"
        return covered

    def _replay_command(self) -> str:
        words = ["bimpala", "attribute", self.run]
        settings = asdict(self.settings)
        for name in (*_ASKING, *_TESTING, "facts"):
            if (value := settings[name]) is True:
                words += [f"--{name}"]
            elif value is not None and (name, value) != ("seed", 0):
                words += [f"--{name}", *(value if isinstance(value, list) else [value])]
        return shlex.join([*map(str, words), "--replay"])


def _totals(query: Query) -> Parts:
    by_action: dict[str, float] = defaultdict(float)
    for action, total in query.totals.get("action", {}).items():
        by_action[query.actions[int(action)] if query.actions else str(action)] += total
    for key, totals in (query.totals | {"action": by_action}).items():
        words = [f"{name} {total:+.3g}" for name, total in sorted(totals.items(), key=lambda item: -item[1])]
        if key in ("level", "episode") and len(words) > 6:
            words = [*words[:3], "…", *words[-3:]]
        if len(words) > 1:
            yield f"By {key}: {', '.join(words)}"


def _verified(check: Verification) -> Table:
    changes = {"highest score": check.top, "highest score, as the scores predict": check.predicted}
    if check.attention is not None:
        changes["highest raw attention"] = check.attention
    changes |= {f"random, trial {i + 1}": change for i, change in enumerate(check.random)}
    title = f"Trained again on the same experience, without {check.dropped:,} samples"
    return Table(title, ("dropped", "change"), [(name, number(change, "+.4g")) for name, change in changes.items()])
