"""The command `ablate`."""

from collections.abc import Sequence
from typing import Any

from bimpala.analyses.analysis import Analysis
from bimpala.analyses.subject import Source, Subject
from bimpala.eigen.ablation import RANKINGS, Ablation, Study, values_of_k
from bimpala.eigen.edits import Truncator
from bimpala.errors import choice
from bimpala.storage.paths import PathLike


def ablate(
    agent: Source,
    *,
    basis: str | None = None,
    keep: Sequence[int] | None = None,
    sites: Sequence[str] | None = None,
    rank_by: str = "size",
    centred: bool = False,
    control: bool = True,
    levels: int = 200,
    start_level: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    **options: Any,
) -> Analysis[Ablation]:
    """Play held-out levels with only the top k eigenfilters of each channel or action, and with k random ones.

    Args:
        agent: A bundled name (maze), a run folder, a checkpoint, an agent file or a state dict.
        basis: channels or actions. By default channels, unless the agent has no gated convolution.
        keep: The values of k. By default 0 1 2 for channels, and 1 2 4 8 32 for actions.
        sites: The layers to edit: gates by name, all (convolutions, the default) or last (convolution).
        rank_by: size, or signed: the most positive terms first.
        centred: For actions, decompose each row of the policy head less the mean row.
        control: Also play with k random terms.
        levels: How many levels to play.
        start_level: Play the levels from this one on, whether or not they are held out.
        max_steps: The steps that each level is allowed. By default, as in the run's own tests, or else the task's
            timeout.
        seed: For the actions, and for the control's terms.
        out: A folder for the result. By default, a new one under analyses/.
        options: How to load the agent: `at`, `game`, `mode`, `env`, `into` and `device`, as for `Subject.open`.
    """
    subject = Subject.open(agent, **options)
    truncator = Truncator(subject.agent, basis, sites, centred)
    study = Study(
        truncator=truncator,
        keep=values_of_k(keep, truncator.basis),
        rank_by=choice("ranking", rank_by, RANKINGS),
        control=control,
        env=subject.env,
        levels=subject.choose_levels(levels, start_level),
        max_steps=subject.step_limit(max_steps),
        seed=seed,
    )
    destination = subject.destination(["ablate", truncator.basis], study.settings(), out)
    return destination.save(study.run())
