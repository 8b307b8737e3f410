"""Read a probe as the eigenfilters of the gate before it, then test by removal, patching and steering."""

import argparse
from pathlib import Path
from typing import Any

from rich.table import Table

from bimpala import eigen
from bimpala.cli.arguments import add_agent, add_out, integer
from bimpala.cli.output import Output, save_results, table
from bimpala.cli.probe import add_concept, folder_name, refuse_beside
from bimpala.envs.maze import STEPS
from bimpala.errors import InputError, check_range, choice
from bimpala.nn import SITES, Agent, load
from bimpala.nn.file import analyses_folder
from bimpala.probes import Concept, Decomposition, Explanation, Probe, explain, fit_probe
from bimpala.probes.causal import MIN_PAIRS
from bimpala.probes.concepts import CONCEPTS, PAIRS, environment
from bimpala.probes.explanation import check_settings
from bimpala.probes.protocol import RANKINGS, check_probe, preceding_gate
from bimpala.probes.table import SCORES
from bimpala.viz import probes as figures
from bimpala.viz.mazes import plot_policy

SITE, REMOVE, MAX_LEVELS = "stage0.block1", 8, 5_000
_LISTED, _PRINTED = 16, 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent(parser)
    add_concept(parser)
    parser.add_argument("--site", help=f"a block, a gate, a stage or fc (default: {SITE})")
    parser.add_argument("--probe", type=Path, help="a saved probe, in place of --concept, --cell, --pairs and --site")
    parser.add_argument("--label", help="for next_move, the move to explain")
    parser.add_argument(
        "--remove", type=integer, default=REMOVE, metavar="K", help=f"eigenfilters to remove (default: {REMOVE})"
    )
    parser.add_argument("--rank_by", default="contribution", help="which ones: contribution (default) or importance")
    parser.add_argument("--patch", nargs="+", metavar="SITE", help="sites to patch whole (default: the probe's gate)")
    parser.add_argument("--strength", type=float, default=1.0, help="a factor on the steering vectors (default: 1)")
    parser.add_argument("--levels", type=integer, default=100, help="levels to test on (default: 100)")
    parser.add_argument("--max_steps", type=integer, default=200, help="steps allowed a level (default: 200)")
    add_out(parser)


def run(args: argparse.Namespace) -> Output:
    agent, by = load(args.agent).to(args.device), choice("ranking", args.rank_by, RANKINGS)
    options = {"k": args.remove, "by": by, "patch_sites": args.patch, "strength": args.strength}
    check_settings(**options, max_steps=args.max_steps)
    check_range("levels", args.levels, MIN_PAIRS, MAX_LEVELS)
    probe, concept, site = _subject(agent, args)
    preceding_gate(agent, site)
    label = args.label and choice("label", args.label, STEPS)
    if (label is None) == (concept.name == "next_move"):
        raise InputError(f"next_move needs a --label ({', '.join(STEPS)}), and no other concept takes one")
    env = environment(agent)
    pairs = concept.contrasts(env, pairs=2 * args.levels, label=label, seed=args.seed)
    removed = None if (args.remove, by) == (REMOVE, RANKINGS[0]) else f"top-{args.remove}-by-{by}"
    name = "-".join(filter(None, ["explain", folder_name(concept), label, site, removed]))
    out = args.out or analyses_folder(args.agent) / name
    if probe is None:
        examples = concept.examples(env, pairs=PAIRS if args.pairs is None else args.pairs, seed=args.seed)
        probe = fit_probe(agent, examples, site, seed=args.seed)
    out.mkdir(parents=True, exist_ok=True)  # a wrong path fails now, not after the tests
    result = explain(agent, probe, pairs, label=label, max_steps=args.max_steps, seed=args.seed, **options)

    found = result.decomposition
    data = {
        "singular_values": found.singular_values,
        "explained_variance": found.explained_variance,
        "components_for_90": found.components_for_90,
        "spectra": found.spectra.values,
        "eigenfilters": _listing(found, "contribution"),
        "eigenfilters_by_importance": _listing(found, "importance"),
        "overlap": eigen.overlap(found.top(_LISTED, by=by), found.top(_LISTED, by=by)),
        **{name: getattr(found, name) for name in ("gate", "gap", "skip_share", "residual")},
        "interventions": result.interventions,
        "probe": {**probe.scores, "ridge": probe.ridge, "seed": probe.source.get("seed")},
        **{name: probe.source.get(name) for name in ("concept", "cell", "pairs", "mode", "backgrounds", "weights")},
        **{name: getattr(args, name) for name in ("remove", "patch", "strength", "levels", "max_steps", "seed")},
        "site": site,
        "label": label,
        "rank_by": by,
    }
    pictures = {
        "singular_values": figures.plot_singular_values(found),
        "spectra": figures.plot_singular_spectra(result),
        "ranking": figures.plot_ranking(found, k=_LISTED, by=by),
        "activations": figures.plot_activations(result),
        "policy": plot_policy(result.policies),
        "interventions": figures.plot_interventions(result.interventions),
    }
    (out / "result.json").unlink(missing_ok=True)  # an earlier run's must never stand beside this one's pictures
    probe.save(out / "probe.safetensors")
    scores = ", ".join(f"{SCORES[name]} {score:.3f}" for name, score in probe.scores.items())
    heading = f"The probe for {concept}{f' = {label}' if label else ''} at {site} has {scores}."
    saved = save_results(out, data, pictures) + ", probe.safetensors"
    return Output(data, [heading, *_summary(result, args.levels), saved])


def _subject(agent: Agent, args: argparse.Namespace) -> tuple[Probe | None, Concept, str]:
    if args.probe is None:
        concept = Concept(args.concept or "cheese_at", cell=args.cell, env=environment(agent))
        return None, concept, choice("site", args.site or SITE, SITES)
    refuse_beside(args, "probe", "concept", "cell", "pairs", "site")
    probe = Probe.load(args.probe)
    check_probe(agent, probe)
    if probe.source.get("concept") not in CONCEPTS:
        raise InputError(f"{args.probe} was not fitted to a built-in concept: explain it with bimpala.probes.explain")
    return probe, Concept(probe.source["concept"], cell=probe.source.get("cell")), probe.site


def _listing(found: Decomposition, by: str) -> list[dict[str, Any]]:
    columns = {"value": found.spectra.values, "importance": found.importance, "contribution": found.contributions}
    return [
        {"component": j, "term": i, **{name: float(column[j, i]) for name, column in columns.items()}}
        for j, i in found.ranking(by)[:_LISTED].tolist()
    ]


def _summary(result: Explanation, levels: int) -> list[Table | str]:
    found = result.decomposition
    parts: list[Table | str] = [
        f"Its first singular component holds {found.explained_variance[0]:.0%} of the variance, "
        f"and {found.components_for_90} of {len(found.singular_values)} hold 90%.",
        f"The concept moves its reading by {found.gap:.3g}: {found.skip_share:.1%} came through the skip path, "
        f"and the rest from {found.gate}.",
        f"The terms sum to the probe's output with a relative residual of {found.residual:.1e}.\n",
    ]
    for by in RANKINGS:
        rows = [
            [f"{row['component']}, {row['term']}", *(f"{row[name]:.3g}" for name in ("value", *RANKINGS[::-1]))]
            for row in _listing(found, by)[:_PRINTED]
        ]
        parts.append(table(f"Eigenfilters by {by}", ("j, i", "λ", "importance sλ", "contribution"), rows))
    tests = [(f"{e.intervention}, {e.target}: {e.measure}", e) for e in result.interventions]
    means = [(name, *(f"{each.mean:.3f}" for each in (e.baseline, e.treated, e.control))) for name, e in tests]
    effects = [(name, f"{e.effect:.3f}", f"{e.excess:.3f}", e.verdict) for name, e in tests]
    return [
        *parts,
        table(f"Causal tests on {levels:,} other levels", ("", "before", "after", "random"), means),
        table("Their effects, with 95% intervals", ("", "effect", "beyond random", "verdict"), effects),
    ]
