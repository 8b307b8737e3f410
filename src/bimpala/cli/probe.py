"""Fit a linear probe for a concept at every site, and score it on held-out levels beside three controls."""

import argparse
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from bimpala.cli.arguments import add_agent, add_out, integer
from bimpala.cli.output import Output, save_results, table
from bimpala.errors import InputError, choice
from bimpala.files import fingerprint
from bimpala.nn import SITES, load
from bimpala.nn.file import analyses_folder
from bimpala.probes import Concept, Examples, ProbeTable, probe_sites
from bimpala.probes.concepts import CONCEPTS, PAIRS, environment
from bimpala.probes.table import CONTROLS, SCORES
from bimpala.viz.probes import plot_scores

_EVENTS = ".probes"  # ends the name of this command's TensorBoard files, so that it replaces no others


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent(parser)
    add_concept(parser)
    parser.add_argument("--examples", type=Path, help="instead of a concept, a .npz file of frames, labels and levels")
    parser.add_argument("--sites", nargs="+", default=SITES, metavar="SITE", help="the sites to probe (default: all)")
    add_out(parser)


def add_concept(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--concept", help=f"one of {', '.join(CONCEPTS)} (default: cheese_at)")
    parser.add_argument(
        "--cell",
        type=integer,
        nargs=2,
        metavar=("X", "Y"),
        help="with y upward (default: 8 14, or 8 10 in mazes up to 7×7)",
    )
    parser.add_argument("--pairs", type=integer, help=f"levels for the probe, two mazes from each (default: {PAIRS})")
    parser.add_argument("--seed", type=integer, default=0, help="seed for every random choice (default: 0)")


def refuse_beside(args: argparse.Namespace, flag: str, *others: str) -> None:
    if given := [name for name in others if getattr(args, name) is not None]:
        raise InputError(f"the file of --{flag} settles --{given[0]}: give one or the other")


def folder_name(concept: Concept) -> str:
    return "-".join(map(str, [concept.name, *(concept.cell or ())]))


def run(args: argparse.Namespace) -> Output:
    agent, sites = (
        load(args.agent).to(args.device),
        sorted({choice("site", site, SITES) for site in args.sites}, key=SITES.index),
    )
    if args.examples is None:
        concept = Concept(args.concept or "cheese_at", cell=args.cell, env=environment(agent))
        examples = concept.examples(
            environment(agent), pairs=PAIRS if args.pairs is None else args.pairs, seed=args.seed
        )
        subject, name = str(concept), folder_name(concept)
    else:
        refuse_beside(args, "examples", "concept", "cell", "pairs")
        examples, subject, name = Examples.load(args.examples), args.examples.name, args.examples.stem
    if len(sites) < len(SITES):  # so that a quick look leaves the whole table in place
        name += f"-{'+'.join(sites)}" if len(sites) <= 5 else f"-{len(sites)}-sites"
    out = args.out or analyses_folder(args.agent) / f"probe-{name}"
    out.mkdir(parents=True, exist_ok=True)  # a wrong path fails now, not after the work
    result = probe_sites(agent, examples, sites=sites, seed=args.seed)

    first = next(iter(result.probes.values()))
    data = {
        "sites": {
            site: {**probe.scores, "ridge": probe.ridge, "controls": result.controls[site]}
            for site, probe in result.probes.items()
        },
        "task": first.task,
        "classes": first.classes,
        "split": result.sizes,
        **examples.source,
        "seed": args.seed,
        "weights": fingerprint(agent.state_dict()),
    }
    files = {site: out / "probes" / f"{site}.safetensors" for site in SITES}
    for stale in (out / "result.json", *files.values(), *out.glob(f"tensorboard/events.*{_EVENTS}")):
        stale.unlink(missing_ok=True)
    for site, probe in result.probes.items():
        probe.save(files[site])
    _log(result, out / "tensorboard")

    main = next(iter(first.scores))
    rows = [
        (
            site,
            *(f"{score:.3f}" for score in (*row.scores.values(), *(result.controls[site][c][main] for c in CONTROLS))),
        )
        for site, row in result.probes.items()
    ]
    columns = ("site", *(SCORES[score] for score in first.scores), *CONTROLS)
    return Output(
        data,
        [
            table(f"{subject}: {result.sizes['test']:,} test frames from held-out levels", columns, rows),
            f"The last three columns are controls: {SCORES[main]} on shuffled labels, an untrained network and pixels.",
            "A high score shows that a concept can be read, not that it is used: `bimpala explain` tests that.",
            save_results(out, data, {"scores": plot_scores(result)}) + ", probes/, tensorboard/",
        ],
    )


def _log(result: ProbeTable, folder: Path) -> None:
    """Each score as a curve over depth: the step is the site's place among the 22."""
    with SummaryWriter(str(folder), filename_suffix=_EVENTS) as writer:
        for site, probe in result.probes.items():
            writer.add_text("site", site, SITES.index(site))
            for fit, scores in {"probe": probe.scores, **result.controls[site]}.items():
                for score, value in scores.items():
                    writer.add_scalar(f"{score}/{fit}", value, SITES.index(site))
