"""The command `probe`."""

import math
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.utils.tensorboard import SummaryWriter

from bimpala.analyses.concepts import Asked
from bimpala.analyses.numbers import OTHERS, Finding, Numbers
from bimpala.analyses.old_commands import Command
from bimpala.analyses.options import Option
from bimpala.analyses.results import Analysis, save
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.display import Parts
from bimpala.display.words import CLOSE, CONTROL_NAMES, SCORES
from bimpala.envs import Environment, ProcGen
from bimpala.errors import InputError, choice
from bimpala.nn.sites import admit
from bimpala.probes import Concept, Examples, ProbeTable, probe_sites
from bimpala.probes.concepts import NOT_BUILT_IN, PAIRS, default_concept, environment
from bimpala.probes.table import SiteScores, score_summary, score_table
from bimpala.storage.paths import PathLike, as_path

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, kw_only=True)
class Site:
    """One site's test scores by name, the main one first, and those of each control."""

    scores: dict[str, float] = field(metadata=OTHERS)
    ridge: float
    controls: dict[str, dict[str, float]]


@dataclass(frozen=True, kw_only=True)
class Probed(Numbers):
    """Each site's scores. `source` holds the examples' own notes, such as `concept` and `cell`."""

    COMMAND = "probe"
    PICTURES = ("scores",)

    sites: dict[str, Site]
    task: str
    classes: Sequence[str]
    split: dict[str, int]
    source: dict[str, Any] = field(metadata=OTHERS)
    seed: int
    weights: str
    environment: str | None = None

    @property
    def asked(self) -> Asked:
        name = self.source.get("concept") or self.source.get("examples")
        return Asked(name, self.source.get("cell"), self.source.get("label"))

    def summary(self) -> Parts:
        yield from score_summary(f"{self.asked}: ", self.split["test"], self._scores())
        yield "A high score shows that a concept can be read, not that it is used: `bimpala explain` tests that."

    def table(self) -> "DataFrame":
        return score_table(self._scores())

    def finding(self) -> Finding:
        score = next(iter(next(iter(self.sites.values())).scores))
        scores = {name: site.scores[score] for name, site in self.sites.items() if not math.isnan(site.scores[score])}
        best = max(scores, key=scores.__getitem__)
        controls = {
            name: 0 if math.isnan(own[score]) else own[score] for name, own in self.sites[best].controls.items()
        }
        rival = max(controls, key=controls.__getitem__)
        alike = scores[best] - controls[rival] < CLOSE
        follows = "so this says nothing of what was learnt" if alike else "so training made it easier to read there"
        sentence = (
            f"“{self.asked}” is read best at {best}, with {SCORES[score]} {scores[best]:.3f}; the best control, "
            f"{CONTROL_NAMES[rival]}, scores {controls[rival]:.3f}, {follows}."
        )
        each = ", ".join(f"{CONTROL_NAMES[name]} {value:.3f}" for name, value in controls.items())
        scale = f"{SCORES[score]} is 1 for a perfect answer. At {best} the controls score: {each}."
        return Finding(f"Where “{self.asked}” can be read", sentence, {"": [self.asked.in_words(), scale]})

    def _scores(self) -> SiteScores:
        return {name: {"probe": site.scores, **site.controls} for name, site in self.sites.items()}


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
    mode: str | None = None,
    env: Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis[Probed]:
    """Fit a linear probe for a concept at every site, and score it on other levels beside three controls.

    The `result` is a `probes.ProbeTable`.
    """
    given = None if isinstance(examples, Examples) else examples
    if examples is not None:
        refuse_beside("examples", concept=concept, cell=cell, pairs=pairs)
        name = "examples" if isinstance(examples, Examples) else as_path(examples).stem
        examples = examples if isinstance(examples, Examples) else Examples.load(examples)
    example = None if examples is None else examples.frames[:4]
    subject = Subject.open(agent, device=device, into=into, game=game, env=env, mode=mode)
    if example is not None:
        subject = replace(subject, agent=admit(subject.agent, example))
    known = subject.agent.sites
    asked = {choice("site", site, known) for site in ([sites] if isinstance(sites, str) else sites or known)}
    sites = [site for site in known if site in asked]
    where = None
    if examples is None:
        where = concept_env(subject)
        question = Concept(concept or default_concept(where), cell=cell, env=where)
        name = folder_name(question)
    some = "+".join(sites) if len(sites) <= 5 else f"{len(sites)}-sites"  # so that a quick look spares the whole table
    folder = subject.folder(out, "probe", name, len(sites) < len(known) and some)
    names = {site: f"probes/{site.replace('/', '-')}.safetensors" for site in sites}
    events = f"tensorboard/events.out.tfevents.{time.time():.6f}.probes"  # an open TensorBoard reads only a new name
    outputs = subject.reserve(Probed, folder, files=[*names.values(), events], inputs=[given])
    if examples is None:
        assert where is not None
        examples = question.examples(where, pairs=PAIRS if pairs is None else pairs, seed=seed)
    table = probe_sites(subject.agent, examples, sites=sites, seed=seed)

    first = table.probes[sites[0]]
    numbers = Probed(
        sites={
            site: Site(
                scores=dict(fitted.scores),
                ridge=fitted.ridge,
                controls={control: dict(scores) for control, scores in table.controls[site].items()},
            )
            for site, fitted in table.probes.items()
        },
        task=first.task,
        classes=first.classes,
        split=dict(table.sizes),
        source=dict(examples.source),
        seed=seed,
        weights=subject.weights,
        environment=where.title if where else None,
    )
    files: dict[str, Callable[[Path], object]] = {names[site]: fitted.save for site, fitted in table.probes.items()}
    files[events] = lambda path: _log(table, known, path)
    return save(numbers, outputs, table, {"scores": table.plot}, files)


def concept_env(subject: Subject) -> ProcGen:
    """The game in which the built-in concepts are asked."""
    if not subject.has_env:
        print(f"{subject.name} names no game, so this is about the maze: choose another with --game", file=sys.stderr)
    env = subject.given_env or environment(subject.agent)
    if not isinstance(env, ProcGen):
        raise InputError(NOT_BUILT_IN)
    return env


def refuse_beside(flag: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"the file of --{flag} settles --{given[0]}: give one or the other")


def folder_name(concept: Concept) -> str:
    return "-".join(map(str, [concept.name, *(concept.cell or ())]))


def _log(table: ProbeTable, known: Sequence[str], file: Path) -> None:
    """Each score as a curve over depth: the step is the site's place among the agent's."""
    with tempfile.TemporaryDirectory() as folder:
        with SummaryWriter(folder) as writer:
            for site, fits in table.scores.items():
                writer.add_text("site", site, known.index(site))
                for fit, scores in fits.items():
                    for score, value in scores.items():
                        writer.add_scalar(f"{score}/{fit}", value, known.index(site))
        (written,) = Path(folder).iterdir()
        shutil.copyfile(written, file)


COMMAND = Command(
    probe,
    Probed,
    {
        "--examples": Option("instead of a concept, a .npz file of frames, labels and levels"),
        "--sites": Option("the sites to probe (default: all)", nargs="+"),
    },
)
