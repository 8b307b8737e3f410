"""Ablation studies: how well an agent plays with only k eigenfilters a direction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from bimpala.eigen.edits import BASES, RANKINGS, chosen_sites, truncate
from bimpala.envs import Environment, Evaluation, evaluate
from bimpala.errors import check_range, choice
from bimpala.files import fingerprint
from bimpala.progress import progress

DEFAULT_KEEP = {"channels": (0, 1, 2), "actions": (1, 2, 4, 8, 32)}
MAX_ROWS = 1024


@dataclass(frozen=True)
class Ablation:
    """One study. An evaluation is None if that agent's logits overflowed, which leaves it no policy to play.

    Attributes:
        keep: The values of k, rising.
        top: For each k, play with the top k terms.
        control: For each k, play with k random terms; empty if no control was run. It is one draw of terms, so its
            intervals cover the choice of levels and not the choice of terms.
    """

    basis: str
    sites: tuple[str, ...]
    rank_by: str
    centred: bool
    keep: tuple[int, ...]
    intact: Evaluation
    top: tuple[Evaluation | None, ...]
    control: tuple[Evaluation | None, ...]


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
    start_level: int = 1_000_000,
    max_steps: int | None = 200,
    seed: int = 0,
    env: Environment | None = None,
) -> Ablation:
    """Play `truncate(agent, k, ...)` for each k in `keep`, on the same levels and with the same random numbers.

    By default k is 0, 1, 2 for channels and 1, 2, 4, 8, 32 for actions. `seed` also draws the control's terms.
    """
    basis, rank_by = choice("basis", basis, BASES), choice("ranking", rank_by, RANKINGS)
    sites = tuple(chosen_sites(agent, basis, sites))
    counts = tuple(sorted(set(DEFAULT_KEEP[basis] if keep is None else keep)))
    check_range("the number of values of k", len(counts), 1, MAX_ROWS)
    check_range("k", counts[-1], 0, 10**9)
    edit = partial(truncate, agent, basis=basis, sites=sites, centred=centred, seed=seed)
    play = partial(evaluate, levels=levels, start_level=start_level, max_steps=max_steps, seed=seed, env=env)

    played: dict[str, Evaluation | None] = {}  # where no term stays, or all do, the control is the same agent
    results = []
    jobs = [(k, ranking) for ranking in (rank_by, "random")[: 1 + control] for k in counts]
    for k, ranking in progress(jobs, "ablating", unit="agent"):
        edited = edit(k, rank_by=ranking)
        if (name := fingerprint(edited.state_dict())) not in played:
            edited.register_forward_hook(_refuse_overflow)
            try:
                played[name] = play(edited)
            except OverflowError:
                played[name] = None
        results.append(played[name])
    top, random = tuple(results[: len(counts)]), tuple(results[len(counts) :])
    return Ablation(basis, sites, rank_by, centred, counts, play(agent), top, random)


def _refuse_overflow(_: nn.Module, __: object, outputs: tuple[Tensor, Tensor]) -> None:
    # Terms of opposite sign hold each other in check; one left alone is squared again in every later layer.
    if not outputs[0].amax(dim=1).isfinite().all():
        raise OverflowError
