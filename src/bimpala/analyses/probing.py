"""The command `probe`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from torch import nn
from torch.utils.tensorboard import SummaryWriter

from bimpala.analyses.results import RESULT, Analysis, save
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.envs import Environment, ProcGen
from bimpala.errors import InputError, choice
from bimpala.paths import PathLike, as_path
from bimpala.probes import Concept, Examples, ProbeTable, probe_sites
from bimpala.probes.concepts import NOT_BUILT_IN, PAIRS, default_concept, environment
from bimpala.viz.probes import plot_scores

_EVENTS = ".probes"  # ends the name of this command's TensorBoard files, so that it replaces no others


def probe(
    agent: Source,
    *,
    concept: str | None = None,
    cell: tuple[int, int] | None = None,
    pairs: int | None = None,
    examples: PathLike | Examples | None = None,
    sites: Sequence[str] | None = None,
    seed: int = 0,
    game: str | None = None,
    env: Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis:
    """Fit a linear probe for a concept at every site, and score it on held-out levels beside three controls.

    The `result` is a `probes.ProbeTable`.
    """
    if examples is not None:
        refuse_beside("examples", concept=concept, cell=cell, pairs=pairs)
        name = "examples" if isinstance(examples, Examples) else as_path(examples).stem
        examples = examples if isinstance(examples, Examples) else Examples.load(examples)
    subject = Subject.open(agent, device, into, game, env, example=None if examples is None else examples.frames[:2])
    known = subject.agent.sites
    asked = {choice("site", site, known) for site in ([sites] if isinstance(sites, str) else sites or known)}
    sites = [site for site in known if site in asked]
    where = None
    if examples is None:
        where = concept_env(subject)
        question = Concept(concept or default_concept(where), cell=cell, env=where)
        name = folder_name(question)
        examples = question.examples(where, pairs=PAIRS if pairs is None else pairs, seed=seed)
    some = "+".join(sites) if len(sites) <= 5 else f"{len(sites)}-sites"  # so that a quick look spares the whole table
    folder = subject.reserve(subject.folder(out, "probe", name, len(sites) < len(known) and some))
    table = probe_sites(subject.agent, examples, sites=sites, seed=seed)

    first = table.probes[sites[0]]
    rows = {site: {**p.scores, "ridge": p.ridge, "controls": table.controls[site]} for site, p in table.probes.items()}
    data = {"sites": rows, "task": first.task, "classes": first.classes, "split": table.sizes, **examples.source}
    files = {site: folder / "probes" / f"{site.replace('/', '-')}.safetensors" for site in known}
    for stale in (folder / RESULT, *files.values(), *folder.glob(f"tensorboard/events.*{_EVENTS}")):
        stale.unlink(missing_ok=True)
    for site, fitted in table.probes.items():
        fitted.save(files[site])
    _log(table, known, folder / "tensorboard")
    data |= {"seed": seed, "weights": subject.weights, "environment": where and where.title}
    return save("probe", folder, data, table, {"scores": lambda: plot_scores(table)})


def concept_env(subject: Subject) -> ProcGen:
    """The game in which the built-in concepts are asked."""
    if not subject.has_env:
        print(f"{subject.name} names no game, so this is about the maze: choose another with --game", file=sys.stderr)
    env = subject.given_env or environment(subject.agent)
    if not isinstance(env, ProcGen):
        raise InputError(NOT_BUILT_IN)
    return env


def refuse_beside(flag: str, **others: object) -> None:
    for name in (name for name, value in others.items() if value is not None):
        raise InputError(f"the file of --{flag} settles --{name}: give one or the other")


def folder_name(concept: Concept) -> str:
    return "-".join(map(str, [concept.name, *(concept.cell or ())]))


def _log(table: ProbeTable, known: Sequence[str], folder: Path) -> None:
    """Each score as a curve over depth: the step is the site's place among the agent's."""
    with SummaryWriter(str(folder), filename_suffix=_EVENTS) as writer:
        for site, fitted in table.probes.items():
            writer.add_text("site", site, known.index(site))
            for fit, scores in {"probe": fitted.scores, **table.controls[site]}.items():
                for score, value in scores.items():
                    writer.add_scalar(f"{score}/{fit}", value, known.index(site))
