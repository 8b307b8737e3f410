"""Ablation studies: how well an agent plays with only k eigenfilters a direction."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from bimpala import viz
from bimpala.display import Parts, Shown, Table, estimate
from bimpala.display.progress import progress
from bimpala.eigen.edits import Truncator
from bimpala.envs import Environment, Episode, Evaluation, evaluate, play, random_policy
from bimpala.envs.base import HELD_OUT
from bimpala.envs.gymnasium_env import as_environment
from bimpala.envs.origins import environment_of
from bimpala.errors import check_range, choice
from bimpala.results.intervals import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

DEFAULT_KEEP = {"channels": (0, 1, 2), "actions": (1, 2, 4, 8, 32)}
MAX_ROWS = 1024


@dataclass(frozen=True)
class Ablation(Shown):
    """One study. An evaluation is None if an agent's logits overflowed, which leaves it no policy to play.

    Attributes:
        keep: The values of k, rising.
        top: For each k, play with the top k terms.
        control: For each k, play with k random terms; empty if no control was run. Draws differ widely, so each
            level has its own, and the intervals cover both the levels and the draws.
        random: Play with random actions, and no agent at all.
    """

    basis: str
    sites: tuple[str, ...]
    rank_by: str
    centred: bool
    keep: tuple[int, ...]
    intact: Evaluation
    top: tuple[Evaluation | None, ...]
    control: tuple[Evaluation | None, ...]
    random: Evaluation | None = None

    def summary(self) -> Parts:
        def solved(played: Evaluation | None) -> str:
            return "overflows" if played is None else estimate(played.solved, ".3f")

        columns = {"top k": self.top} | ({"random k": self.control} if self.control else {})
        rows: list[list[object]] = [
            [k, *(solved(each[i]) for each in columns.values())] for i, k in enumerate(self.keep)
        ]
        title = f"Share of {len(self.intact.episodes):,} levels solved [95% interval], in the basis of {self.basis}"
        rows.append(["intact", solved(self.intact)])
        if self.random:
            rows.append(["random actions", solved(self.random)])
        yield Table(title, ("k", *columns), rows)

    def table(self) -> "DataFrame":
        """A row for each agent that played, with its means and the ends of their intervals; NaN if it overflowed."""

        def by_k(evaluations: Sequence[Evaluation | None]) -> dict[int, dict[str, Estimate]]:
            return {k: each.estimates() if each else {} for k, each in zip(self.keep, evaluations, strict=False)}

        return ablation_table(self.intact.estimates(), by_k(self.top), by_k(self.control))

    def plot(self) -> "Figure":
        """Share solved and steps against k."""
        return viz.plot_ablation(self)


def ablation_table(
    intact: Mapping[str, Estimate],
    top: Mapping[int, Mapping[str, Estimate]],
    control: Mapping[int, Mapping[str, Estimate]],
) -> "DataFrame":
    from pandas import DataFrame

    def row(terms: str, k: int | None, estimates: Mapping[str, Estimate]) -> dict[str, object]:
        cells: dict[str, object] = {"terms": terms, "k": k}
        for name, found in estimates.items():
            cells |= found.columns(name)
        return cells

    rows = [row("top", k, each) for k, each in top.items()]
    rows += [row("random", k, each) for k, each in control.items()]
    return DataFrame([*rows, row("intact", None, intact)]).astype({"k": "Int64"})


def ablate(
    agent: nn.Module,
    *,
    basis: str = "channels",
    keep: Sequence[int] | None = None,
    sites: str | Sequence[str] | None = None,
    rank_by: str = "size",
    centred: bool = False,
    control: bool = True,
    levels: int = 200,
    start_level: int = HELD_OUT,
    max_steps: int | None = 200,
    seed: int = 0,
    env: Environment | None = None,
) -> Ablation:
    """Play `truncate(agent, k, ...)` for each k in `keep`, on the same levels and with the same random numbers.

    By default k is 0, 1, 2 for channels and 1, 2, 4, 8, 32 for actions. `seed` also draws the control's terms.
    """
    rank_by = choice("ranking", rank_by, ("size", "signed"))
    env = environment_of(agent) if env is None else as_environment(env)
    truncate = Truncator(agent, basis, sites, centred)
    counts = tuple(sorted(set(DEFAULT_KEEP[truncate.basis] if keep is None else keep)))
    check_range("the number of values of k", len(counts), 1, MAX_ROWS)
    for k in counts:
        check_range("k", k, 0, 10**9)
    env = env or environment_of(agent)
    intact, aimless = (
        evaluate(each, levels=levels, start_level=start_level, max_steps=max_steps, seed=seed, env=env)
        for each in (agent, random_policy(env))
    )
    chosen, seed = [episode.level for episode in intact.episodes], int(seed)

    def played(matches: Iterable[tuple[nn.Module, Sequence[int]]]) -> Evaluation | None:
        episodes: list[Episode] = []
        for edited, its_levels in matches:
            edited.register_forward_hook(_refuse_overflow)
            try:
                episodes += play(edited, its_levels, max_steps=max_steps, seed=seed, env=env, keep_frames=False)
            except OverflowError:
                return None
        return Evaluation.of(episodes, max_steps, env)

    top, random = [], []
    for k in progress(counts, "ablating", unit="k"):
        top.append(played([(truncate(k, rank_by, seed), chosen)]))
        if control:
            draws = ((truncate(k, "random", (seed << 31) + level), [level]) for level in chosen)
            no_choice = k == 0 or k >= truncate.most_terms
            random.append(top[-1] if no_choice else played(progress(draws, "control", total=levels, unit="level")))
    layers = tuple(truncate.layers)
    return Ablation(truncate.basis, layers, rank_by, centred, counts, intact, tuple(top), tuple(random), aimless)


def _refuse_overflow(_: nn.Module, __: object, outputs: tuple[Tensor, Tensor]) -> None:
    # Terms of opposite sign hold each other in check; one left alone is squared again in every later layer.
    if not outputs[0].amax(dim=1).isfinite().all():
        raise OverflowError
