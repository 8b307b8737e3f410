"""How a training's levels were chosen, out of how many, and what they share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from bimpala.analyses.answers import Attributed
from bimpala.display.words import counted
from bimpala.envs import Environment
from bimpala.envs.kinds import Comparison, parse_kind
from bimpala.envs.levels import HELD_OUT, TrainingLevels
from bimpala.errors import InputError
from bimpala.report.retraining.runs import Trained

SAMPLED = 5_000  # training levels whose facts are read
_FALSE_ALARMS = 0.01
_MOST_VALUES = 8  # of one fact, at which levels are split


class Choice:
    """The settings with which a run chose among its levels."""

    def __init__(self, run: Trained) -> None:
        more = run.settings.get("data.env.more_of")
        if run.task and run.task.init_args:  # a config may name a file, where the task has its levels
            more = run.task.init_args.get("more_of")
        self.kind: str | None = more if isinstance(more, str) else None
        self.favoured: list[int] = more if isinstance(more, list) else []
        self.share: float = run.settings.get("data.env.more_share", 0.0)
        self.without: list[int] = (run.task and run.task.init_args.get("without_levels")) or []
        self.replayed: float = run.settings.get("data.level_replay.share", 0.0)
        self.pool = (run.task and run.task.levels) or TrainingLevels()

    def __str__(self) -> str:
        """To follow "trained". It is empty for even draws."""
        parts = []
        if self.kind or self.favoured:
            which = f"levels where {self.kind}" if self.kind else counted(len(self.favoured), "listed level")
            parts.append(f"with {self.share:.0%} of its episodes set aside for {which}")
        if self.without:
            parts.append(f"without {counted(len(self.without), 'level')}")
        if self.replayed:
            parts.append("with prioritised level replay")
        return " and ".join(parts)

    def paragraphs(self, env: Environment, answers: Sequence[Attributed]) -> Iterator[str]:
        """`answers` are the saved attributions of behaviours, which may be what chose the levels."""
        if self.kind:
            yield f"{self._commonness(self.kind, env)} {_named_by(self.kind, answers)}"
        for verb, levels in (("favoured", self.favoured), ("left out", self.without)):
            if levels:
                pool = f"{self.pool.count:,}" if self.pool.count else "two billion"
                count = f"It {verb} {counted(len(levels), 'level')}, out of {pool} that training draws from."
                yield " ".join(filter(None, [count, _ranked_by(levels, answers), self._shared(levels, env)]))
        if self.replayed:
            yield (
                f"Level replay chose as training went: {self.replayed:.0%} of the episodes repeat a level, most often "
                "one whose rewards surprised the agent. It uses no attribution, and names no cause."
            )

    def _sample(self) -> list[int]:
        return [self.pool.first + i for i in range(min(self.pool.count or HELD_OUT, SAMPLED))]

    def _commonness(self, kind: str, env: Environment) -> str:
        sample = self._sample()
        try:
            count = int(parse_kind(kind).holds(env.facts(sample)).sum())
        except InputError:
            return "The original's environment lacks the facts of that kind."
        which = "training levels" if len(sample) == self.pool.count else "training levels that were counted"
        usual = count / len(sample)
        return (
            f"Of {len(sample):,} {which}, {count:,} are of that kind. So its share of the episodes went from "
            f"{usual:.1%} to about {self.share + (1 - self.share) * usual:.0%}."
        )

    def _shared(self, levels: Sequence[int], env: Environment) -> str:
        chosen = levels[:SAMPLED]
        others = sorted(set(self._sample()) - set(levels))
        facts = env.facts([*chosen, *others])
        if not facts or not others:
            return ""
        listed = np.arange(len(chosen) + len(others)) < len(chosen)
        if (trait := shared_trait(facts, listed)) is None:
            return "No single fact sets them clearly apart from the others."
        holds = trait.holds(facts)
        return (
            f"What sets them apart most is {trait}: that is so in {holds[listed].mean():.0%} of them, and in "
            f"{holds[~listed].mean():.0%} of {len(others):,} others."
        )


def shared_trait(facts: Mapping[str, Sequence[Any]], listed: Bool[np.ndarray, " level"]) -> Comparison | None:
    """The comparison that is most often true of the listed levels and not of others, unless chance would do as well."""
    from scipy.stats import hypergeom

    def gap(trait: Comparison) -> float:
        holds = trait.holds(facts)
        return float(holds[listed].mean() - holds[~listed].mean())

    traits = [trait for name, column in facts.items() for trait in _splits(name, np.asarray(column))]
    best = max(traits, key=gap)
    holds = best.holds(facts)
    chance = hypergeom.sf(holds[listed].sum() - 1, len(listed), holds.sum(), listed.sum())
    return best if chance * len(traits) < _FALSE_ALARMS else None


def _splits(fact: str, column: np.ndarray) -> list[Comparison]:
    if column.dtype.kind not in "iuf":
        return [Comparison(fact, "==", value) for value in np.unique(column).tolist()]
    values = np.unique(np.quantile(column, np.linspace(0, 1, _MOST_VALUES), method="nearest")).tolist()
    rounded = [value if isinstance(value, int) else float(f"{value:.3g}") for value in values]
    return [Comparison(fact, sign, value) for value in rounded for sign in ("<=", ">=")]


def _named_by(kind: str, answers: Sequence[Attributed]) -> str:
    for answer in answers:
        if not answer.kinds:
            continue
        for verb, found in (("raised", answer.kinds.supporting), ("lowered", answer.kinds.opposing)):
            names = [str(parse_kind(each.kind)) for each in found]
            if kind in names:
                rank = "the clearest" if kind == names[0] else "one, though not the clearest,"
                return (
                    f"It is {rank} of the kinds that {verb} “{answer.settings.behaviour}”, in a search of "
                    f"{len(answer.kinds.facts)} facts about the agent's {answer.kinds.levels:,} training levels."
                )
    if any(kind == answer.settings.kind for answer in answers):
        return "It is the kind that the question was asked of, and not one that the attribution found."
    return "No attribution in this page names that kind, so why it was chosen is not known here."


def _ranked_by(levels: Sequence[int], answers: Sequence[Attributed]) -> str:
    sentences = []
    for answer in answers:
        raising = {level for level, score in answer.levels if score > 0}
        lowering = {level for level, score in answer.levels if score < 0}
        if raising or lowering:
            sentences.append(
                f"They include {len(raising & set(levels))} of the {len(raising)} that raised "
                f"“{answer.settings.behaviour}” most, and {len(lowering & set(levels))} of the {len(lowering)} that "
                "lowered it most."
            )
    return " ".join(sentences) or "No attribution in this page scores them, so why they were chosen is not known here."
