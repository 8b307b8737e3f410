"""A probe for each site, beside three controls that say how much its score means."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from bimpala import viz
from bimpala.display import Parts, Shown, Table, number
from bimpala.display.progress import progress
from bimpala.display.words import SCORES
from bimpala.errors import InputError, check_range, choice
from bimpala.nn import Agent
from bimpala.nn.sites import Network, admit
from bimpala.probes.activations import collect, passes
from bimpala.probes.examples import Examples, Split
from bimpala.probes.probe import Probe
from bimpala.probes.ridge import MAX_RIDGE, RIDGES, solve, standardise_

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

#: By site, then by fit ("probe" or a control), then by the score's name.
SiteScores = Mapping[str, Mapping[str, Mapping[str, float]]]
CONTROLS = ("shuffled", "untrained", "pixels")
_SAME_AS = {f"stage{i}": f"stage{i}.block1" for i in range(3)}


@dataclass(frozen=True)
class ProbeTable(Shown):
    """Each site's probe, with its test scores in `probes[site].scores`.

    Attributes:
        controls: `controls[site][control]` holds the scores of the same fit on shuffled labels, on an untrained
            network of the same shape, and on the frames' pixels.
        sizes: How many examples were for training, validation and test.
    """

    probes: Mapping[str, Probe]
    controls: Mapping[str, Mapping[str, Mapping[str, float]]]
    sizes: Mapping[str, int]

    @property
    def scores(self) -> SiteScores:
        return {site: {"probe": fitted.scores, **self.controls[site]} for site, fitted in self.probes.items()}

    def summary(self) -> Parts:
        return score_summary("", self.sizes["test"], self.scores)

    def table(self) -> "DataFrame":
        """A row for each site and `fit`, which is "probe" or a control, with its test scores."""
        return score_table(self.scores)

    def plot(self) -> "Figure":
        """The main score at each site, with the controls."""
        return viz.plot_probes(self)


def score_summary(lead: str, test_frames: int, scores: SiteScores) -> Parts:
    first = next(iter(scores.values()))
    names = list(first["probe"])
    controls = [fit for fit in first if fit != "probe"]
    rows = []
    for site, fits in scores.items():
        values = [*(fits["probe"][name] for name in names), *(fits[control][names[0]] for control in controls)]
        rows.append([site, *(number(value, ".3f") for value in values)])
    title = f"{lead}{test_frames:,} test frames from levels that the probe has not seen"
    yield Table(title, ["site", *(SCORES[name] for name in names), *controls], rows)
    yield f"The last three are controls: {SCORES[names[0]]} on shuffled labels, an untrained network and pixels."


def score_table(scores: SiteScores) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame({"site": site, "fit": fit, **own} for site, fits in scores.items() for fit, own in fits.items())


def fit_probe(agent: Network, examples: Examples, site: str, *, ridge: float | None = None, seed: int = 0) -> Probe:
    """The probe that `probe_sites` gives for one site; or with `ridge`, the one for that penalty."""
    if ridge is not None:
        check_range("ridge", ridge, min(RIDGES), MAX_RIDGE)
    agent = admit(agent, examples.frames[:4])
    site, split = choice("site", site, agent.sites), examples.split(seed=seed)
    activations = collect(agent, split.frames, [site])[site]
    return _fit(agent, site, activations, [split], RIDGES if ridge is None else [ridge])[0]


def probe_sites(agent: Network, examples: Examples, *, sites: Sequence[str] | None = None, seed: int = 0) -> ProbeTable:
    """Fit and test a probe and its controls at each site, all on one split."""
    agent = admit(agent, examples.frames[:4])
    sites = agent.sites if sites is None else [sites] if isinstance(sites, str) else sites
    asked = {choice("site", site, agent.sites) for site in sites}
    if not (sites := [site for site in agent.sites if site in asked]):
        raise InputError("there are no sites to probe")
    split = examples.split(seed=seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        untrained = agent.untrained()
        parts = [split.targets[part] for part in (split.train, split.validation, split.test)]
        shuffled = replace(split, targets=torch.cat([part[torch.randperm(len(part))] for part in parts]))

    probes, controls = {}, {}
    with progress(None, "probing", total=2 * len(sites), unit="site") as bar:
        for site, (probes[site], chance) in _fit_sites(agent, [split, shuffled], sites):
            controls[site] = {"shuffled": chance.scores}
            bar.update()
        (pixels,) = _fit(agent, "pixels", split.frames.float(), [split])
        for site, (control,) in _fit_sites(untrained, [split], sites):
            controls[site] |= {"untrained": control.scores, "pixels": pixels.scores}
            bar.update()
    sizes = dict(zip(("train", "validation", "test"), map(len, parts), strict=True))
    return ProbeTable({site: probes[site] for site in sites}, {site: controls[site] for site in sites}, sizes)


def _fit_sites(agent: Network, splits: Sequence[Split], sites: Sequence[str]) -> Iterator[tuple[str, list[Probe]]]:
    frames, same = splits[0].frames, _SAME_AS if isinstance(agent, Agent) else {}
    for group in passes(agent, frames, list(dict.fromkeys(same.get(site, site) for site in sites))):
        activations = collect(agent, frames, group)
        for distinct in group:
            fitted = _fit(agent, distinct, activations.pop(distinct), splits)
            for site in sites:
                if same.get(site, site) == distinct:
                    yield site, [_renamed(probe, site) for probe in fitted]


def _renamed(probe: Probe, site: str) -> Probe:
    renamed = deepcopy(probe)
    renamed.site = site
    return renamed


def _fit(
    agent: Network,
    site: str,
    activations: Float[Tensor, "example ..."],
    splits: Sequence[Split],
    ridges: Sequence[float] = RIDGES,
) -> list[Probe]:
    """A probe for each of several labellings of one split. It overwrites all but the test activations."""
    train, validation, test = splits[0].train, splits[0].validation, splits[0].test
    flat, shape = activations.flatten(1), activations.shape[1:]
    mean, scale = standardise_(flat[train])
    targets = torch.stack([split.targets[: test.start] for split in splits])
    weights, chosen = solve(flat[train], flat[validation].sub_(mean).div_(scale), targets, ridges)
    probes = [Probe(ridge=ridge) for ridge in chosen]
    for probe, split, weight in zip(probes, splits, weights, strict=True):
        probe.prepare(agent, site, split, mean.view(shape), scale.view(shape))
        probe.requires_grad_(False).eval().weight.copy_(weight.view(-1, *shape))
        probe.scores = probe.score(activations[test], split.targets[test])
    return probes
