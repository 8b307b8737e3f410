"""A probe for each site, beside three controls that say how much its score means."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from bimpala import viz
from bimpala.display import Parts, Table, number
from bimpala.display.progress import progress
from bimpala.display.words import CONTROL_NAMES, SCORES, concept_name, listed
from bimpala.errors import InputError, check_range, choice
from bimpala.nn.sites import Network, admit
from bimpala.probes.activations import collect, passes
from bimpala.probes.examples import Examples, Split
from bimpala.probes.probe import Probe
from bimpala.probes.ridge import MAX_RIDGE, RIDGES, solve, standardise_
from bimpala.results import UNSAVED, Figures, Files, Result
from bimpala.results.serialising import fields_from_json

if TYPE_CHECKING:
    from pandas import DataFrame

CONTROLS = ("shuffled", "untrained", "pixels")


@dataclass(frozen=True)
class Site:
    """The test scores of one site's probe by name, the main one first, its penalty, and each control's scores."""

    scores: dict[str, float]
    ridge: float
    controls: dict[str, dict[str, float]]

    def to_json(self) -> dict[str, Any]:
        return {**self.scores, "ridge": self.ridge, "controls": self.controls}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Site":
        return fields_from_json(cls, {**data, "scores": {name: data[name] for name in SCORES if name in data}})


@dataclass(frozen=True, kw_only=True)
class ProbeTable(Result):
    """How well a concept can be read at each site.

    Attributes:
        task: binary, classes or number.
        split: How many examples were for training, validation and test.
        concept: The concept's name, unless the user brought labelled frames.
        examples: The file that those came from.
        probes: Each site's probe. A loaded table has none: its folder holds their files.
        depths: Each site's place among all of the agent's.
    """

    COMMAND = "probe"

    sites: dict[str, Site]
    task: str
    classes: tuple[str, ...]
    split: dict[str, int]
    concept: str | None = None
    cell: tuple[int, ...] | None = None
    examples: str | None = None
    probes: dict[str, Probe] = field(default_factory=dict, repr=False, compare=False, metadata=UNSAVED)
    depths: dict[str, int] = field(default_factory=dict, repr=False, compare=False, metadata=UNSAVED)

    @property
    def asked(self) -> str:
        """The concept with its cell, or the file of examples."""
        return concept_name(self.concept or self.examples, self.cell)

    @property
    def score_names(self) -> list[str]:
        """f1, accuracy and auroc; or for a number, r2. The first is the main one."""
        return list(next(iter(self.sites.values())).scores)

    @property
    def controls(self) -> dict[str, dict[str, dict[str, float]]]:
        """By site, the scores of the same fit on `shuffled` labels, on an `untrained` network and on `pixels`."""
        return {name: site.controls for name, site in self.sites.items()}

    def summary(self) -> Parts:
        main = self.score_names[0]
        best = max(self.sites, key=lambda name: self.sites[name].scores[main])
        rivals = [f"{number(self.controls[best][name][main], '.3f')} for {CONTROL_NAMES[name]}" for name in CONTROLS]
        score = number(self.sites[best].scores[main], ".3f")
        yield f"The highest {SCORES[main]} for {self.asked} is {score}, at {best}, against {listed(rivals)}."
        rows = []
        for name, site in self.sites.items():
            values = [*site.scores.values(), *(site.controls[control][main] for control in CONTROLS)]
            rows.append([name, *(number(value, ".3f") for value in values)])
        title = f"Scores on {self.split['test']:,} frames of unseen levels, and the {SCORES[main]} of each control"
        yield Table(title, ["site", *(SCORES[name] for name in self.score_names), *CONTROLS], rows)
        yield "A high score shows that a concept can be read, not that it is used: `bimpala explain` tests that."

    def table(self) -> "DataFrame":
        """A row for each site and `fit`, which is "probe" or a control, with its test scores."""
        from pandas import DataFrame

        return DataFrame({"site": site, "fit": fit, **scores} for site, fit, scores in self._fits())

    def figures(self) -> Figures:
        return {"scores": lambda: viz.plot_probes(self)}

    def files(self) -> Files:
        files: Files = {f"probes/{site.replace('/', '-')}.safetensors": fit.save for site, fit in self.probes.items()}
        if self.depths:
            files["tensorboard/events.out.tfevents.probes"] = self._write_events
        return files

    def _fits(self) -> Iterator[tuple[str, str, dict[str, float]]]:
        for name, site in self.sites.items():
            for fit, scores in ({"probe": site.scores} | site.controls).items():
                yield name, fit, scores

    def _write_events(self, file: Path) -> None:
        """For TensorBoard, each score as a curve over depth."""
        from torch.utils.tensorboard import SummaryWriter

        with tempfile.TemporaryDirectory() as folder:
            with SummaryWriter(folder) as writer:
                for site, depth in self.depths.items():
                    writer.add_text("site", site, depth)
                for site, fit, scores in self._fits():
                    for score, value in scores.items():
                        writer.add_scalar(f"{score}/{fit}", value, self.depths[site])
            (written,) = Path(folder).iterdir()
            shutil.copyfile(written, file)


def chosen_sites(agent: Network, sites: Sequence[str] | None) -> list[str]:
    """These sites, or else all, each once and in the agent's order."""
    if sites is None:
        return list(agent.sites)
    asked = {choice("site", site, agent.sites) for site in ([sites] if isinstance(sites, str) else sites)}
    if not asked:
        raise InputError("there are no sites to probe")
    return [site for site in agent.sites if site in asked]


def fit_probe(agent: Network, examples: Examples, site: str, *, ridge: float | None = None, seed: int = 0) -> Probe:
    """The probe that `probe_sites` gives for one site, without its controls.

    Args:
        agent: Any network that takes the examples' frames.
        examples: Labelled frames, as from `Concept.examples`.
        site: The site to read.
        ridge: The penalty. By default, the one that does best on the validation levels.
        seed: For the split.
    """
    if ridge is not None:
        check_range("ridge", ridge, min(RIDGES), MAX_RIDGE)
    agent = admit(agent, examples.frames[:4])
    site = choice("site", site, agent.sites)
    split = examples.split(seed=seed)
    activations = collect(agent, split.frames, [site])[site]
    return _fit(agent, site, activations, [split], RIDGES if ridge is None else [ridge])[0]


def probe_sites(agent: Network, examples: Examples, *, sites: Sequence[str] | None = None, seed: int = 0) -> ProbeTable:
    """Fit and test a probe and its controls at each site, all on one split.

    Args:
        agent: Any network that takes the examples' frames.
        examples: Labelled frames, as from `Concept.examples`.
        sites: The sites to probe. By default, all.
        seed: For the split and the controls.
    """
    agent = admit(agent, examples.frames[:4])
    sites = chosen_sites(agent, sites)
    split = examples.split(seed=seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        untrained = agent.untrained()
        parts = [split.targets[part] for part in (split.train, split.validation, split.test)]
        shuffled = replace(split, targets=torch.cat([part[torch.randperm(len(part))] for part in parts]))

    probes, controls = {}, {}
    with progress(None, "probing", total=2 * len(sites), unit="site") as bar:
        for site, (fitted, chance) in _fit_sites(agent, [split, shuffled], sites):
            probes[site] = fitted
            controls[site] = {"shuffled": chance.scores}
            bar.update()
        (pixels,) = _fit(agent, "pixels", split.frames.float(), [split])
        for site, (control,) in _fit_sites(untrained, [split], sites):
            controls[site] |= {"untrained": control.scores, "pixels": pixels.scores}
            bar.update()
    cell = examples.source.get("cell")
    return ProbeTable(
        sites={site: Site(probes[site].scores, probes[site].ridge, controls[site]) for site in sites},
        task=split.task,
        classes=split.classes,
        split=dict(zip(("train", "validation", "test"), map(len, parts), strict=True)),
        concept=examples.source.get("concept"),
        cell=cell and tuple(cell),
        examples=examples.source.get("examples"),
        probes={site: probes[site] for site in sites},
        depths={site: agent.sites.index(site) for site in sites},
    )


def _fit_sites(agent: Network, splits: Sequence[Split], sites: Sequence[str]) -> Iterator[tuple[str, list[Probe]]]:
    frames = splits[0].frames
    for group in passes(agent, frames, sites):
        activations = collect(agent, frames, group)
        for site in group:
            yield site, _fit(agent, site, activations.pop(site), splits)


def _fit(
    agent: Network,
    site: str,
    activations: Float[Tensor, "example ..."],
    splits: Sequence[Split],
    ridges: Sequence[float] = RIDGES,
) -> list[Probe]:
    """A probe for each of several labellings of one split. It overwrites all but the test activations."""
    train, validation, test = splits[0].train, splits[0].validation, splits[0].test
    flat = activations.flatten(1)
    shape = activations.shape[1:]
    mean, scale = standardise_(flat[train])
    targets = torch.stack([split.targets[: test.start] for split in splits])
    weights, chosen = solve(flat[train], flat[validation].sub_(mean).div_(scale), targets, ridges)
    probes = [Probe(ridge=ridge) for ridge in chosen]
    for probe, split, weight in zip(probes, splits, weights, strict=True):
        probe.prepare(agent, site, split, mean.view(shape), scale.view(shape))
        probe.requires_grad_(False).eval().weight.copy_(weight.view(-1, *shape))
        probe.scores = probe.score(activations[test], split.targets[test])
    return probes
