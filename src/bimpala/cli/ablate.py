"""Play the same levels with only the top k eigenfilters of each channel or action, and with k random ones."""

import argparse
from typing import Any

from rich.table import Table

from bimpala.cli.arguments import add_agent, add_out, integer
from bimpala.cli.output import Output, save_results, table
from bimpala.eigen import Ablation, ablate
from bimpala.eigen.edits import chosen_sites
from bimpala.envs import Evaluation
from bimpala.errors import InputError, choice
from bimpala.files import fingerprint
from bimpala.nn import load
from bimpala.nn.file import analyses_folder
from bimpala.viz.ablation import plot_ablation

_PLAY = ("levels", "start_level", "max_steps", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent(parser)
    parser.add_argument("--basis", default="channels", help="channels (the default) or actions")
    parser.add_argument(
        "--keep", type=integer, nargs="+", metavar="K", help="default: 0 1 2 for channels, 1 2 4 8 32 for actions"
    )
    parser.add_argument(
        "--sites", nargs="+", metavar="SITE", help="gates by name, last (conv layer) or all (conv layers, the default)"
    )
    parser.add_argument("--rank_by", default="size", help="size (the default) or signed: the most positive first")
    parser.add_argument("--centred", action="store_true", help="for actions, subtract the mean row of the head")
    parser.add_argument("--no_control", action="store_true", help="do not also play with k random terms")
    parser.add_argument("--levels", type=integer, default=200, help="how many levels (default: 200)")
    parser.add_argument("--start_level", type=integer, default=1_000_000, help="the first (default: 1000000)")
    parser.add_argument("--max_steps", type=integer, default=200, help="steps allowed a level (default: 200)")
    parser.add_argument("--seed", type=integer, default=0, help="seed for actions and the control (default: 0)")
    add_out(parser)


def run(args: argparse.Namespace) -> Output:
    agent = load(args.agent).to(args.device)
    convolutions = chosen_sites(agent, "channels", None)
    if agent.origin.game is None:
        raise InputError(f"{args.agent} was not trained on a ProcGen game: in Python, pass `env` to eigen.ablate")
    groups = {"all": convolutions, "last": convolutions[-1:], **{site: [site] for site in [*convolutions, "fc"]}}
    sites = args.sites and [site for name in args.sites for site in groups[choice("site", name, groups)]]
    settings = {name: getattr(args, name) for name in _PLAY}
    if args.out is not None:
        args.out.mkdir(parents=True, exist_ok=True)  # a bad path should fail now, not after minutes of play
    study = ablate(
        agent,
        basis=args.basis,
        keep=args.keep,
        sites=sites,
        rank_by=args.rank_by,
        centred=args.centred,
        control=not args.no_control,
        **settings,
    )

    rows = [{"keep": k, **_scores(top), "control": None} for k, top in zip(study.keep, study.top, strict=True)]
    for row, control in zip(rows, study.control, strict=False):
        row["control"] = _scores(control)
    data = {
        "rows": rows,
        "intact": _scores(study.intact),
        **{name: getattr(study, name) for name in ("basis", "sites", "rank_by", "centred")},
        **settings,
        "weights": fingerprint(agent.state_dict()),
    }
    where = next((name for name, group in groups.items() if tuple(group) == study.sites), "+".join(study.sites))
    words = [
        "ablate",
        study.basis,
        where if study.basis == "channels" else "",
        study.rank_by,
        "centred" * study.centred,
    ]
    folder = args.out or analyses_folder(args.agent) / "-".join(word for word in words if word not in ("", "size"))
    saved = save_results(folder, data, {"ablation": plot_ablation(study)})
    played = f"{args.levels:,} levels from {args.start_level:,}, at most {args.max_steps:,} steps; 95% intervals."
    if study.control:
        played += " Random terms are drawn anew for each level."
    return Output(data, [_table(study), f"Edited: {', '.join(study.sites)}.", played, saved])


def _scores(evaluation: Evaluation | None) -> dict[str, Any]:
    if evaluation is None:
        return {"solved": None, "mean_steps": None, "intervals": None}
    estimates = {"solved": evaluation.solved, "mean_steps": evaluation.mean_steps}
    intervals = {name: [estimate.low, estimate.high] for name, estimate in estimates.items()}
    return {**{name: estimate.mean for name, estimate in estimates.items()}, "intervals": intervals}


def _table(study: Ablation) -> Table:
    def cells(evaluation: Evaluation | None) -> list[str]:
        return ["overflows"] * 2 if evaluation is None else [f"{evaluation.solved:.3f}", f"{evaluation.mean_steps:.1f}"]

    columns = ["k", "solved", "steps"]
    rows = [[str(k), *cells(top)] for k, top in zip(study.keep, study.top, strict=True)]
    if study.control:
        columns += ["random k: solved", "random k: steps"]
        rows = [row + cells(control) for row, control in zip(rows, study.control, strict=True)]
    each = f"{'centred ' * study.centred}{study.basis.removesuffix('s')}"
    title = f"The top k eigenfilters of each {each}, ranked by {study.rank_by.replace('signed', 'signed value')}"
    return table(title, columns, [*rows, ["intact", *cells(study.intact)]])
