"""Ablation studies: how well an agent plays with only k eigenfilters a direction."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from typing_extensions import Self

from bimpala import viz
from bimpala.display import Parts, Table, estimate
from bimpala.display.progress import progress
from bimpala.display.words import term_name
from bimpala.eigen.edits import Truncator
from bimpala.envs import Environment, Episode, Evaluation, play, random_policy
from bimpala.envs.evaluation import evaluate_on
from bimpala.envs.origins import environment_of
from bimpala.envs.testing import TestLevels, choose_levels, step_limit
from bimpala.errors import InputError, choice, integer
from bimpala.results import Figures, Result

if TYPE_CHECKING:
    from pandas import DataFrame

DEFAULT_KEEP = {"channels": (0, 1, 2), "actions": (1, 2, 4, 8, 32)}
RANKINGS = ("size", "signed")
_COLUMNS = {"solved": ("solved", ".3f"), "mean_return": ("return", ".3f"), "mean_steps": ("steps", ".1f")}
_OVERFLOWED = dict.fromkeys([*_COLUMNS, "intervals"])


@dataclass(frozen=True)
class Ablation(Result):
    """One study. An evaluation is None if an agent's logits overflowed, which leaves it no policy to play.

    The JSON has `rows`: for each k, its evaluation, with `keep` and `control` beside that one's keys.

    Attributes:
        keep: The values of k, rising.
        top: For each k, play with the top k terms.
        control: For each k, play with k random terms; empty if no control was run. Draws differ widely, so each
            level has its own, and the intervals cover both the levels and the draws.
        random: Play with random actions, and no agent at all.
    """

    COMMAND = "ablate"

    basis: str
    sites: tuple[str, ...]
    rank_by: str
    centred: bool
    keep: tuple[int, ...]
    intact: Evaluation
    top: tuple[Evaluation | None, ...]
    control: tuple[Evaluation | None, ...]
    random: Evaluation | None = None

    @property
    def measures(self) -> tuple[str, str]:
        """Those that are printed and drawn. Where the task does not say what solves it, the return stands first."""
        return "mean_return" if self.intact.solved is None else "solved", "mean_steps"

    @property
    def kept_terms(self) -> str:
        """What k counts, such as "eigenvectors of each centred action"."""
        each = "centred action" if self.centred else self.basis.removesuffix("s")
        return f"{term_name(self.sites)}s of each {each}"

    def summary(self) -> Parts:
        yield self._answer()
        names = [_COLUMNS[measure][0] for measure in self.measures]
        columns = ["k", *names]
        rows = [[str(k), *self._cells(played)] for k, played in zip(self.keep, self.top, strict=True)]
        if self.control:
            columns += [f"random k: {name}" for name in names]
            rows = [row + self._cells(played) for row, played in zip(rows, self.control, strict=True)]
        rows.append(["intact", *self._cells(self.intact)])
        if self.random:
            rows.append(["random actions", *self._cells(self.random)])
        ranking = "signed value" if self.rank_by == "signed" else self.rank_by
        yield Table(f"The top k {self.kept_terms}, ranked by {ranking}", columns, rows)
        yield f"Edited: {', '.join(self.sites)}."
        drawn = " Random terms are drawn anew for each level." if self.control else ""
        yield f"{self.intact.title}; 95% intervals.{drawn}"
        if self.intact.solved_means:
            yield f"A level counts as solved if {self.intact.solved_means}."

    def table(self) -> "DataFrame":
        """A row for each agent that played, with its means and the ends of their intervals; NaN if it overflowed."""
        from pandas import DataFrame

        rows = [_row("top", k, played) for k, played in zip(self.keep, self.top, strict=True)]
        rows += [_row("random", k, played) for k, played in zip(self.keep, self.control, strict=False)]
        return DataFrame([*rows, _row("intact", None, self.intact)]).astype({"k": "Int64"})

    def figures(self) -> Figures:
        return {"ablation": lambda: viz.plot_ablation(self)}

    def to_json(self) -> dict[str, Any]:
        data = super().to_json()
        tops = [played or _OVERFLOWED for played in data.pop("top")]
        controls = [played or _OVERFLOWED for played in data.pop("control")] or [None] * len(tops)
        rows = zip(self.keep, tops, controls, strict=True)
        return data | {"rows": [{"keep": k, **top, "control": control} for k, top, control in rows]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        rows = data["rows"]
        top = [row if row["intervals"] else None for row in rows]
        control = [row["control"] if row["control"]["intervals"] else None for row in rows if row["control"]]
        return super().from_json({**data, "keep": [row["keep"] for row in rows], "top": top, "control": control})

    def _answer(self) -> str:
        measure = self.measures[0]
        name = "share solved" if measure == "solved" else "mean return"
        intact = getattr(self.intact, measure)
        opening = f"The intact agent's {name} is {estimate(intact, '.3f')}."
        for k, played in zip(self.keep, self.top, strict=True):
            if played and getattr(played, measure).mean >= intact.low:
                score = estimate(getattr(played, measure), ".3f")
                return f"{opening} The smallest k that reaches this interval is {k}, with {score}."
        return opening if math.isnan(intact.low) else f"{opening} No k that was tried reaches this interval."

    def _cells(self, played: Evaluation | None) -> list[str]:
        if played is None:
            return ["overflows" for _ in self.measures]
        return [estimate(getattr(played, measure), _COLUMNS[measure][1]) for measure in self.measures]


def _row(terms: str, k: int | None, played: Evaluation | None) -> dict[str, object]:
    cells: dict[str, object] = {"terms": terms, "k": k}
    for name, found in (played.estimates() if played else {}).items():
        cells |= found.columns(name)
    return cells


def ablate(
    agent: nn.Module,
    *,
    basis: str | None = None,
    keep: Sequence[int] | None = None,
    sites: str | Sequence[str] | None = None,
    rank_by: str = "size",
    centred: bool = False,
    control: bool = True,
    levels: int = 200,
    start_level: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    env: Environment | None = None,
) -> Ablation:
    """Play `truncate(agent, k, ...)` for each k, on the same held-out levels and with the same random numbers.

    Args:
        agent: A network with bilinear layers.
        basis: channels or actions. By default channels, unless the agent has no gated convolution.
        keep: The values of k. By default 0, 1, 2 for channels, and 1, 2, 4, 8, 32 for actions.
        sites: The layers to edit, as for `truncate`.
        rank_by: size, or signed: the most positive terms first.
        centred: For actions, decompose each row of the policy head less the mean row.
        control: Also play with k random terms.
        levels: How many levels to play.
        start_level: Play the levels from this one on, in place of held-out ones.
        max_steps: The steps that each level is allowed. By default, as in `envs.evaluate`.
        seed: For the actions, and for the control's terms.
        env: By default the agent's own. It may also be a `gymnasium.Env`, or the id of one.
    """
    truncator = Truncator(agent, basis, sites, centred)
    env = environment_of(agent, env)
    study = Study(
        truncator=truncator,
        keep=values_of_k(keep, truncator.basis),
        rank_by=choice("ranking", rank_by, RANKINGS),
        control=control,
        env=env,
        levels=choose_levels(agent, env, levels, start_level),
        max_steps=step_limit(env, max_steps, agent),
        seed=seed,
    )
    return study.run()


def values_of_k(keep: Sequence[int] | None, basis: str) -> tuple[int, ...]:
    given = DEFAULT_KEEP[basis] if keep is None else keep
    if not len(given):
        raise InputError("`keep` needs at least one value of k")
    return tuple(sorted({integer("k", k, 0, 10**9) for k in given}))


@dataclass(frozen=True, kw_only=True)
class Study:
    """All that decides an ablation, before it is played."""

    truncator: Truncator
    keep: tuple[int, ...]
    rank_by: str
    control: bool
    env: Environment
    levels: TestLevels
    max_steps: int
    seed: int

    def settings(self) -> dict[str, Any]:
        return self.levels.settings() | {
            "basis": self.truncator.basis,
            "sites": list(self.truncator.layers),
            "centred": self.truncator.centred,
            "keep": self.keep,
            "rank_by": self.rank_by,
            "control": self.control,
            "max_steps": self.max_steps,
            "seed": self.seed,
        }

    def run(self) -> Ablation:
        levels = self.levels.levels
        title = f"{self.levels}, at most {self.max_steps:,} steps"
        intact = evaluate_on(self.truncator.model, levels, self.env, self.max_steps, self.seed, title=title)
        top = []
        control = []
        for k in progress(self.keep, "ablating", unit="k"):
            top.append(self._play([(self.truncator(k, self.rank_by, int(self.seed)), levels)]))
            if self.control:
                has_choice = 0 < k < self.truncator.most_terms
                control.append(self._play_random_terms(k) if has_choice else top[-1])
        return Ablation(
            basis=self.truncator.basis,
            sites=tuple(self.truncator.layers),
            rank_by=self.rank_by,
            centred=self.truncator.centred,
            keep=self.keep,
            intact=intact,
            top=tuple(top),
            control=tuple(control),
            random=evaluate_on(random_policy(self.env), levels, self.env, self.max_steps, self.seed),
        )

    def _play_random_terms(self, k: int) -> Evaluation | None:
        draws = ((self.truncator(k, "random", (int(self.seed) << 31) + level), [level]) for level in self.levels)
        return self._play(progress(draws, "control", total=len(self.levels), unit="level"))

    def _play(self, matches: Iterable[tuple[nn.Module, Sequence[int]]]) -> Evaluation | None:
        """Each edited agent plays its own levels. None if one overflows."""
        episodes: list[Episode] = []
        for edited, levels in matches:
            edited.register_forward_hook(_refuse_overflow)
            try:
                episodes += play(
                    edited, levels, max_steps=self.max_steps, seed=self.seed, env=self.env, keep_frames=False
                )
            except OverflowError:
                return None
        return Evaluation.of(episodes, self.max_steps, self.env)


def _refuse_overflow(_: nn.Module, __: object, outputs: tuple[Tensor, Tensor]) -> None:
    # Terms of opposite sign hold each other in check; one left alone is squared again in every later layer.
    if not outputs[0].amax(dim=1).isfinite().all():
        raise OverflowError
