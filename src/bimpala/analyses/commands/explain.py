"""The command `explain`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import nn

from bimpala import eigen, probes
from bimpala.analyses.commands.probe import concept_env, folder_name, refuse_beside
from bimpala.analyses.concepts import Asked
from bimpala.analyses.interventions import conclusion, explained
from bimpala.analyses.numbers import OTHERS, Finding, Numbers
from bimpala.analyses.old_commands import Command
from bimpala.analyses.options import Option, whole
from bimpala.analyses.results import Analysis, save
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.display import Parts, Table, number
from bimpala.display.words import SCORES
from bimpala.envs import Environment
from bimpala.errors import InputError, choice, integer
from bimpala.nn import Agent
from bimpala.probes import Concept, Decomposition, Probe
from bimpala.probes.causal import MIN_PAIRS
from bimpala.probes.concepts import CONCEPTS, PAIRS, default_concept
from bimpala.probes.explanation import check_settings, effect_name, effect_summary, effect_table
from bimpala.probes.protocol import RANKINGS, check_probe, preceding_gate
from bimpala.probes.verdicts import Effect
from bimpala.storage.paths import PathLike, as_path
from bimpala.viz import probes as plots
from bimpala.viz.mazes import plot_policy

if TYPE_CHECKING:
    from pandas import DataFrame

SITE, REMOVE, MAX_LEVELS = "stage0.block1", 8, 5_000
_LISTED = 16
_FILE = "probe.safetensors"


@dataclass(frozen=True)
class Eigenfilter:
    """One term of one singular component of the probe."""

    component: int
    term: int
    value: float
    importance: float
    contribution: float


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The probe's test scores by name, and how it was fitted."""

    scores: dict[str, float] = field(metadata=OTHERS)
    ridge: float
    seed: int | None


@dataclass(frozen=True, kw_only=True)
class Explained(Numbers):
    """A `probes.Decomposition`, the causal tests, and the settings of both."""

    COMMAND = "explain"
    PICTURES = ("interventions", "policy", "activations", "singular_values", "spectra", "ranking")

    singular_values: list[float]
    explained_variance: list[float]
    components_for_90: int
    gate: str
    gap: float
    skip_share: float
    residual: float
    spectra: list[list[float]]
    eigenfilters: list[Eigenfilter]
    eigenfilters_by_importance: list[Eigenfilter]
    overlap: list[list[float]]
    interventions: Sequence[Effect]
    probe: Fit
    concept: str
    cell: Sequence[int] | None
    pairs: int | None
    mode: str | None
    backgrounds: bool | None
    weights: str
    remove: int
    patch: str | Sequence[str] | None
    strength: float
    levels: int
    max_steps: int
    seed: int
    site: str
    label: str | None
    rank_by: str
    environment: str | None = None

    @property
    def asked(self) -> Asked:
        return Asked(self.concept, self.cell, self.label)

    def summary(self) -> Parts:
        scores = ", ".join(f"{SCORES[name]} {number(value, '.3f')}" for name, value in self.probe.scores.items())
        yield f"The probe for {self.asked} at {self.site} has {scores}."
        yield (
            f"Its first singular component holds {self.explained_variance[0]:.0%} of the variance, "
            f"and {self.components_for_90} of {len(self.singular_values)} hold 90%."
        )
        yield (
            f"The concept moves the probe's output by {self.gap:.3g}: {number(self.skip_share, '.1%')} came through "
            f"the skip path, and the rest from {self.gate}."
        )
        yield f"The terms sum to the probe's output with a relative residual of {self.residual:.1e}.\n"
        for by, listing in (("contribution", self.eigenfilters), ("importance", self.eigenfilters_by_importance)):
            rows = [
                [
                    f"{each.component}, {each.term}",
                    *(f"{x:.3g}" for x in (each.value, each.importance, each.contribution)),
                ]
                for each in listing[:8]
            ]
            yield Table(f"Eigenfilters by {by}", ("component, eigenfilter", "λ", "importance sλ", "contribution"), rows)
        means = [
            (effect_name(test), *(number(each.mean, ".3f") for each in (test.baseline, test.treated, test.control)))
            for test in self.interventions
        ]
        yield Table(f"Causal tests on {self.levels:,} other levels", ("", "before", "after", "random"), means)
        yield from effect_summary("Their effects, with 95% intervals", self.interventions)

    def table(self) -> "DataFrame":
        return effect_table(self.interventions)

    def finding(self) -> Finding:
        mazes = (
            "The tests play mazes that were edited for this question, so they are not the levels of the other sections."
        )
        return Finding(
            f"Is “{self.asked}” used at {self.site}?",
            conclusion(self.interventions, self.asked, self.site),
            {"": [self.asked.in_words(), mazes]} | explained(self.interventions, self.site, self.gate),
        )


def explain(
    agent: Source,
    *,
    concept: str | None = None,
    cell: tuple[int, int] | None = None,
    pairs: int | None = None,
    site: str | None = None,
    probe: PathLike | None = None,
    label: str | None = None,
    remove: int = REMOVE,
    rank_by: str = "contribution",
    patch: Sequence[str] | None = None,
    strength: float = 1.0,
    levels: int = 100,
    max_steps: int = 200,
    seed: int = 0,
    game: str | None = None,
    mode: str | None = None,
    env: Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis[Explained]:
    """Read a probe as the eigenfilters of the gate before it, then test by removal, patching and steering.

    The `result` is a `probes.Explanation`.
    """
    subject = Subject.open(agent, device=device, into=into, game=game, env=env, mode=mode)
    by = choice("ranking", rank_by, RANKINGS)
    model, levels = subject.agent, integer("levels", levels, MIN_PAIRS, MAX_LEVELS)
    options: dict = {"k": remove, "by": by, "patch_sites": patch, "strength": strength, "max_steps": max_steps}
    check_settings(model, **options)
    where = concept_env(subject)
    fitted = None
    if probe is None:
        question = Concept(concept or default_concept(where), cell=cell, env=where)
        usual = SITE if isinstance(model, Agent) else next(iter(eigen.bilinear_sites(model)), model.sites[0])
        site = choice("site", site or usual, model.sites)
    else:
        refuse_beside("probe", concept=concept, cell=cell, pairs=pairs, site=site)
        check_probe(model, fitted := Probe.load(probe))
        if fitted.source.get("concept") not in CONCEPTS:
            raise InputError(f"{probe} was not fitted to a built-in concept: explain it with bimpala.probes.explain")
        question, site = Concept(fitted.source["concept"], cell=fitted.source.get("cell")), fitted.site
    preceding_gate(model, site)
    if (label is None) == bool(question.classes):
        needs = f"needs a --label ({', '.join(question.classes)})" if question.classes else "takes no --label"
        raise InputError(f"{question.name} {needs}")
    label = label and choice("label", label.replace("_", " "), question.classes)
    removed = (remove, by) != (REMOVE, RANKINGS[0]) and f"top {remove} by {by}"
    folder = subject.folder(out, "explain", folder_name(question), label, site, removed)
    in_place = probe is not None and (folder / _FILE).exists() and (folder / _FILE).samefile(as_path(probe))
    outputs = subject.reserve(Explained, folder, files=[] if in_place else [_FILE], inputs=[probe])
    contrasts = question.contrasts(where, pairs=2 * levels, label=label, seed=seed)
    if fitted is None:
        examples = question.examples(where, pairs=PAIRS if pairs is None else pairs, seed=seed)
        fitted = probes.fit_probe(model, examples, site, seed=seed)
    result = probes.explain(model, fitted, contrasts, label=label, seed=seed, **options)

    found = result.decomposition
    numbers = Explained(
        singular_values=found.singular_values.tolist(),
        explained_variance=found.explained_variance.tolist(),
        components_for_90=found.components_for_90,
        gate=found.gate,
        gap=found.gap,
        skip_share=found.skip_share,
        residual=found.residual,
        spectra=found.spectra.values.tolist(),
        eigenfilters=_listing(found, "contribution"),
        eigenfilters_by_importance=_listing(found, "importance"),
        overlap=eigen.overlap(found.top(_LISTED, by=by), found.top(_LISTED, by=by)).tolist(),
        interventions=result.interventions,
        probe=Fit(scores=dict(fitted.scores), ridge=fitted.ridge, seed=fitted.source.get("seed")),
        concept=fitted.source["concept"],
        cell=fitted.source.get("cell"),
        pairs=fitted.source.get("pairs"),
        mode=fitted.source.get("mode"),
        backgrounds=fitted.source.get("backgrounds"),
        weights=fitted.source["weights"],
        remove=remove,
        patch=patch,
        strength=strength,
        levels=levels,
        max_steps=max_steps,
        seed=seed,
        site=site,
        label=label,
        rank_by=by,
        environment=where.title,
    )
    figures = {
        "singular_values": lambda: plots.plot_singular_values(found),
        "spectra": lambda: plots.plot_singular_spectra(result),
        "ranking": lambda: plots.plot_ranking(found, k=_LISTED, by=by),
        "activations": lambda: plots.plot_activations(result),
        **({"policy": lambda: plot_policy(result.policies)} if result.policies else {}),
        "interventions": result.plot,
    }
    return save(numbers, outputs, result, figures, {} if in_place else {_FILE: fitted.save})


def _listing(found: Decomposition, by: str) -> list[Eigenfilter]:
    return [
        Eigenfilter(
            component=j,
            term=i,
            value=float(found.spectra.values[j, i]),
            importance=float(found.importance[j, i]),
            contribution=float(found.contributions[j, i]),
        )
        for j, i in found.ranking(by)[:_LISTED].tolist()
    ]


COMMAND = Command(
    explain,
    Explained,
    {
        "--site": Option("a block, a gate, a stage or fc (default: stage0.block1)"),
        "--probe": Option("a saved probe, in place of --concept, --cell, --pairs and --site"),
        "--label": Option("for a concept with classes, the one to explain"),
        "--remove": Option("eigenfilters to remove", whole, metavar="K"),
        "--rank_by": Option("which ones: contribution or importance"),
        "--patch": Option("sites to patch whole (default: the probe's gate)", nargs="+", metavar="SITE"),
        "--strength": Option("a factor on the steering vectors", float),
        "--levels": Option("levels to test on", whole),
    },
)
