"""The command `explain`."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from bimpala import eigen, probes
from bimpala.analyses.probing import concept_env, folder_name, refuse_beside
from bimpala.analyses.results import RESULT, Analysis, save
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.envs import Environment
from bimpala.errors import InputError, choice, integer
from bimpala.nn import Agent
from bimpala.paths import PathLike
from bimpala.probes import Concept, Decomposition, Probe
from bimpala.probes.causal import MIN_PAIRS
from bimpala.probes.concepts import CONCEPTS, PAIRS, default_concept
from bimpala.probes.explanation import check_settings
from bimpala.probes.protocol import RANKINGS, check_probe, preceding_gate
from bimpala.viz import probes as plots
from bimpala.viz.mazes import plot_policy

SITE, REMOVE, MAX_LEVELS = "stage0.block1", 8, 5_000
_LISTED = 16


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
    env: Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis:
    """Read a probe as the eigenfilters of the gate before it, then test by removal, patching and steering.

    The `result` is a `probes.Explanation`.
    """
    subject, by = Subject.open(agent, device, into, game, env), choice("ranking", rank_by, RANKINGS)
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
    contrasts = question.contrasts(where, pairs=2 * levels, label=label, seed=seed)
    if fitted is None:
        examples = question.examples(where, pairs=PAIRS if pairs is None else pairs, seed=seed)
        fitted = probes.fit_probe(model, examples, site, seed=seed)
    removed = (remove, by) != (REMOVE, RANKINGS[0]) and f"top {remove} by {by}"
    folder = subject.reserve(subject.folder(out, "explain", folder_name(question), label, site, removed))
    result = probes.explain(model, fitted, contrasts, label=label, seed=seed, **options)

    found = result.decomposition
    numbers = ("singular_values", "explained_variance", "components_for_90", "gate", "gap", "skip_share", "residual")
    data = {
        **{name: getattr(found, name) for name in numbers},
        "spectra": found.spectra.values,
        "eigenfilters": _listing(found, "contribution"),
        "eigenfilters_by_importance": _listing(found, "importance"),
        "overlap": eigen.overlap(found.top(_LISTED, by=by), found.top(_LISTED, by=by)),
        "interventions": result.interventions,
        "probe": {**fitted.scores, "ridge": fitted.ridge, "seed": fitted.source.get("seed")},
        **{name: fitted.source.get(name) for name in ("concept", "cell", "pairs", "mode", "backgrounds", "weights")},
        **{"remove": remove, "patch": patch, "strength": strength, "levels": levels, "max_steps": max_steps},
        **{"seed": seed, "site": site, "label": label, "rank_by": by, "environment": where.title},
    }
    figures = {
        "singular_values": lambda: plots.plot_singular_values(found),
        "spectra": lambda: plots.plot_singular_spectra(result),
        "ranking": lambda: plots.plot_ranking(found, k=_LISTED, by=by),
        "activations": lambda: plots.plot_activations(result),
        **({"policy": lambda: plot_policy(result.policies)} if result.policies else {}),
        "interventions": lambda: plots.plot_interventions(result.interventions),
    }
    (folder / RESULT).unlink(missing_ok=True)  # an earlier one must never stand beside this probe
    fitted.save(folder / "probe.safetensors")
    return save("explain", folder, data, result, figures)


def _listing(found: Decomposition, by: str) -> list[dict[str, Any]]:
    columns = {"value": found.spectra.values, "importance": found.importance, "contribution": found.contributions}
    return [
        {"component": j, "term": i, **{name: float(column[j, i]) for name, column in columns.items()}}
        for j, i in found.ranking(by)[:_LISTED].tolist()
    ]
