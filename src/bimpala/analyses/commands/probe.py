"""The command `probe`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bimpala.analyses.analysis import Analysis
from bimpala.analyses.subject import Source, Subject
from bimpala.errors import InputError
from bimpala.nn.sites import admit
from bimpala.probes import Concept, Examples, ProbeTable, probe_sites
from bimpala.probes.concepts import PAIRS, default_concept, environment
from bimpala.probes.table import chosen_sites
from bimpala.storage.paths import PathLike


def probe(
    agent: Source,
    *,
    concept: str | None = None,
    cell: tuple[int, int] | None = None,
    pairs: int | None = None,
    examples: PathLike | Examples | None = None,
    sites: Sequence[str] | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    **options: Any,
) -> Analysis[ProbeTable]:
    """Fit a linear probe for a concept at every site, and score it on other levels beside three controls.

    Args:
        agent: A bundled name such as maze, a run folder, a checkpoint, an agent file or a state dict.
        concept: In the maze, cheese_at (the default), mouse_at, next_move or distance. In heist, keys_held (the
            default), next_target or gem_quadrant.
        cell: For cheese_at and mouse_at: the column from the left and the row from the bottom, counted from 0. By
            default 8 14, or the like of it in smaller mazes.
        pairs: How many levels to draw, each of which gives two frames. By default, 2,000.
        examples: In place of a concept, a .npz file with the arrays frames, labels and levels.
        sites: The sites to probe. By default, all.
        seed: For the levels, their split and the controls.
        out: A folder for the result. By default, one among the agent's analyses.
        options: How to load the agent: `at`, `game`, `mode`, `env`, `into` and `device`, as for `Subject.open`.
    """
    if examples is not None:
        where = {name: options.get(name) for name in ("game", "mode", "env")}
        refuse_beside("examples", {"concept": concept, "cell": cell, "pairs": pairs} | where)
        examples = examples if isinstance(examples, Examples) else Examples.load(examples)
    subject = Subject.open(agent, **options)

    if examples is None:
        network = subject.agent
        env = environment(network, subject.given_env)
        question = Concept(concept or default_concept(env), cell=cell, env=env)
        name = question.words
        settings = question.source(env, PAIRS if pairs is None else pairs)
    else:
        network = admit(subject.agent, examples.frames[:4])
        name = [Path(examples.source.get("examples", "examples")).stem]
        settings = {**examples.source, "examples_digest": examples.digest, "environment": None}
    sites = chosen_sites(network, sites)
    destination = subject.destination(["probe", *name], settings | {"probed": sites, "seed": seed}, out)

    if examples is None:
        examples = question.examples(env, pairs=settings["pairs"], seed=seed)
    return destination.save(probe_sites(network, examples, sites=sites, seed=seed))


def refuse_beside(flag: str, options: Mapping[str, object]) -> None:
    """Refuse the options that a file makes needless."""
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"the file of --{flag} settles --{given[0]}: give one or the other")
