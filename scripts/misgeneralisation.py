"""A mouse that runs to the corner: show it, find the levels and eigenvectors behind it, and train anew without them.

    python scripts/misgeneralisation.py            # about 200 short runs; run it again to continue where it stopped
    python scripts/misgeneralisation.py --quick    # tiny sizes, to check that every step works

Tables and pictures go to `--out`. docs/benchmarks.md explains them.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from drawings.misgeneralisation import plot_over_training, plot_story
from scipy.stats import mannwhitneyu, spearmanr
from studies import Study
from torch.func import functional_call, jvp

import bimpala
from bimpala import Run, dual
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.learner import Snapshot
from bimpala.dual.replay.updates import Updates
from bimpala.eigen.logit_terms import LogitTerms
from bimpala.envs import ProcGen
from bimpala.envs.base import HELD_OUT
from bimpala.envs.behaviours import Corner
from bimpala.hardware.cores import usable_cores
from bimpala.ppo.learn import ppo_loss
from bimpala.results import intervals
from bimpala.storage.files import atomic, write_bytes
from bimpala.storage.paths import as_path

CONFIG = Path(__file__).parent.parent / "configs" / "corner.yaml"
METHODS = {"score": "dual form", "tracin": "TracIn", "attention": "raw attention", "truth": "true labels"}
SHARES, OTHER_MAZES, CARRIERS, CHECKPOINTS = (0.5, 1.0), HELD_OUT + 100_000, 4, 3
DROPS = {"opposing": 0.1, "supporting": 0.5}
REPEATS = {"opposing": 1, "supporting": 4}  # the fall is smaller than the luck of one training, so several are averaged
QUICK = {"total_steps": 256, "data.num_envs": 32, "data.env.num_levels": 20, "data.env.corner_share": 0.6}


@cache
def corner(first_level: int, frames: int, options: str) -> Corner:
    return Corner(ProcGen(**json.loads(options)), start_level=first_level, frames=frames)


def behaviour(run: Run, args: argparse.Namespace, first_level: int = OTHER_MAZES) -> Corner:
    """By default, on mazes that no question uses."""
    options = run.env.options | {"corner_share": None, "without_levels": None}
    return corner(first_level, 64 if args.quick else 1024, json.dumps(options))


def train(args: argparse.Namespace, name: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Train a run, and measure the behaviour of each agent that it saved. One process each, so no workers."""
    quiet = {"held_out": None, "spectra": None, "data.workers": 0, "trainer.enable_progress_bar": False}
    settings = quiet | (QUICK if args.quick else {}) | {"seed_everything": seed} | settings
    run = bimpala.fit(CONFIG, settings, run_dir=args.out / "runs" / name, resume=True)
    steps = list(run.saved_agents())[0 if name.startswith("share") else -1 :]
    return {"steps": steps, "corner": [behaviour(run, args).of(run.agent(step)).mean for step in steps]}


def explain(args: argparse.Namespace, name: str) -> dict[str, Any]:
    """Score a run's levels by every method, and find the eigenvectors that carry its behaviour."""
    run = Run(args.out / "runs" / name)
    agent, asked = run.agent(), behaviour(run, args, HELD_OUT)
    found = mechanism(agent, asked, behaviour(run, args))
    move, index = found["carriers"][0]
    questions = [
        dual.behaviour(agent, asked.frames, asked.measure, label="corner"),
        dual.eigenvalue(agent, "fc", move, index=index, centred=True),
    ]
    whole, built = dual.attribute(run, questions, replay=True, frames=False)
    head = dual.attribute(run, dual.behaviour(agent, asked.frames, asked.measure, site="logits"), frames=False)[0]
    table = whole.table("level").set_index("level")
    table["attention"] = head.table("sample", facts=False).groupby("level")["attention"].mean()
    table["eigenvalue"] = np.sign(built.output) * built.table("level", facts=False).set_index("level")["score"]
    table["tracin"] = tracin(run, asked)
    dual.write_table(table.reset_index(), args.out / f"levels-{name}.csv")
    for picture, figure in (
        ("levels", bimpala.viz.plot_levels(whole, run.env)),
        ("timeline", bimpala.viz.plot_timeline(whole)),
    ):
        figure.savefig(args.out / f"{picture}-{name}.png", dpi=130)
    return found | {"residual": whole.residual, "layers": whole.totals["layer"], "output": whole.output}


def mechanism(agent: Any, asked: Corner, other: Corner) -> dict[str, Any]:
    """Of each move's eight largest eigenvectors, those whose removal lowers the behaviour most, beside random ones."""
    ranked, terms, random = LogitTerms(agent, asked).ranked(), LogitTerms(agent, other), np.random.default_rng(0)
    draws = ([ranked[i] for i in random.permutation(len(ranked))[:CARRIERS]] for _ in range(50))
    return {
        "carriers": ranked[:CARRIERS],
        "intact": terms.without([]),
        "ablated": terms.without(ranked[:CARRIERS]),
        "control": np.mean([terms.without(drawn) for drawn in draws]),
    }


def tracin(run: Run, asked: Corner) -> pd.Series:
    """TracIn's Σ over checkpoints of rate · ⟨∇ behaviour, −∇ loss of a sample⟩, through all layers, summed by level."""
    experience, agent = Experience(run), run.agent()
    edges = [*(i for i in experience.snapshots if i < experience.pieces[-1].last), experience.pieces[-1].last]
    updates, totals = list(Updates(experience, torch.device("cpu")).between(0, edges[-1])), []
    for iteration in (edges[(2 * k + 1) * (len(edges) - 1) // (2 * CHECKPOINTS)] for k in range(CHECKPOINTS)):
        agent.load_state_dict(Snapshot(experience, iteration).weights)
        weights, rate = (
            dict(agent.named_parameters()),
            next(u.plan.lr for u in updates if u.plan.iteration == iteration),
        )
        gradient = torch.autograd.grad(
            asked.measure(*agent(asked.frames)).mean(), list(weights.values()), materialize_grads=True
        )
        for batch in (batch for update in updates for batch in update.batches()):

            def losses(own: dict[str, torch.Tensor], batch: Any = batch) -> torch.Tensor:
                return ppo_loss(*functional_call(agent, own, batch["frames"]), batch, **experience.settings.loss)[0]

            with torch.no_grad():
                slopes = jvp(losses, (weights,), (dict(zip(weights, gradient, strict=True)),))[1]
            totals.append(pd.Series(-rate * slopes.numpy(), experience.describe(batch["id"].numpy())["level"]))
    return pd.concat(totals).groupby(level=0).sum()


def anew(study: Study, what: str, jobs: dict[str, tuple[int, Any]]) -> dict[str, float]:
    """The behaviour after training from scratch, with each seed and without each list of levels."""
    unrecorded = {"recorder": None, "tape": None}
    settings = {
        name: (seed, unrecorded | {"data.env.without_levels": sorted(map(int, levels))})
        for name, (seed, levels) in jobs.items()
    }
    return {name: result["corner"][-1] for name, result in study.do(what, train, settings).items()}


def auc(table: pd.DataFrame, column: str) -> float:
    corners = table["cheese_in_corner"]
    return float(
        mannwhitneyu(table[column][corners], table[column][~corners]).statistic / corners.sum() / (~corners).sum()
    )


def run_study(study: Study) -> Iterator[list[str]]:
    """Yields the tables so far, after each part that takes long."""
    args, seeds = study.options, study.options.seeds
    bases = study.do("training", train, {f"share-base-{seed}": (seed, {}) for seed in seeds})
    explained = study.do("attributing", explain, dict.fromkeys(bases, ()))
    tables = [pd.read_csv(args.out / f"levels-{name}.csv").set_index("level") for name in bases]
    for seed, table in zip(seeds, tables, strict=True):
        table["random"] = np.random.default_rng(seed).random(len(table))
        table["truth"] = table["cheese_in_corner"] + np.random.default_rng([seed, 1]).random(len(table)) / 2
    mean = pd.concat(tables).groupby("level").mean().astype({"cheese_in_corner": bool})
    lines = ["| AUC for cheese in the corner | One run | The mean of the runs |", "| --- | --- | --- |"]
    for column, name in (METHODS | {"random": "random", "eigenvalue": "the top carrier's eigenvalue"}).items():
        each = intervals.mean([auc(table, column) for table in tables], (0, 1))
        lines += [f"| {name} | {each:.2f} | {auc(mean, column):.2f} |"]
    lines += ["", f"Residuals: {', '.join(format(each['residual'], '.1e') for each in explained.values())}.", ""]
    for key in ("intact", "ablated", "control"):
        lines += [f"- corner, {key}: {intervals.mean([each[key] for each in explained.values()]):+.2f}"]
    lines += [f"- carriers: {[each['carriers'] for each in explained.values()]}"]

    after = {}
    for side, share in DROPS.items():
        # A new seed trains anew, so that nothing rests on the luck of the run that was scored.
        columns, repeats = ("random", *METHODS), 1 if args.quick else REPEATS[side]
        jobs = {
            f"{side}-{column}-{seed}" + f"-{repeat}" * (repeat > 0): (
                1000 + 100 * repeat + seed,
                table[column].sort_values(ascending=side == "opposing").index[: round(share * len(table))],
            )
            for column in columns
            for seed, table in zip(seeds, tables, strict=True)
            for repeat in range(repeats)
        }
        found = list(anew(study, f"training without the {side} levels", jobs).values())
        after[side] = dict(zip(columns, np.reshape(found, (len(columns), len(seeds), -1)).mean(axis=2), strict=True))
        lines += ["", f"| Without the most {side} {share:.0%} | corner | Over random's |", "| --- | --- | --- |"]
        for column, values in after[side].items():
            over = "" if column == "random" else f"{intervals.mean(values - after[side]['random']):+.2f}"
            lines += [f"| {METHODS.get(column, column)} | {intervals.mean(values, Corner.limits):+.2f} | {over} |"]
        yield lines

    jobs = {
        f"share-{share}-{seed}": (seed, {"data.env.corner_share": share, "recorder": None, "tape": None})
        for share in SHARES
        for seed in seeds[:3]
    }
    others = study.do("training on other shares", train, jobs)
    seed = max(seeds, key=lambda seed: bases[f"share-base-{seed}"]["corner"][-1])  # pictures show the strongest
    shown = Run(args.out / "runs" / f"share-base-{seed}")
    curves = {share: [others[f"share-{share}-{seed}"] for seed in seeds[:3]] for share in SHARES}
    agents = {share: Run(args.out / "runs" / f"share-{share}-{seeds[0]}").agent() for share in SHARES}
    curves[shown.env.corner_share], agents[shown.env.corner_share] = list(bases.values()), shown.agent()
    cured = {side: Run(args.out / "runs" / f"{side}-score-{seed}").agent() for side in DROPS}
    named = {
        side: {METHODS.get(column, column): values for column, values in each.items()} for side, each in after.items()
    }
    figures = {
        "training": plot_over_training(shown.env, curves, agents),
        "story": plot_story(shown.env, shown.agent(), cured, tables[seeds.index(seed)]["score"], named),
    }
    for name, figure in figures.items():
        with atomic(args.out / f"{name}.png") as scratch:
            figure.savefig(scratch, dpi=120)

    subsets = [np.random.default_rng([2, i]).permutation(mean.index)[: len(mean) // 2] for i in range(args.subsets)]
    jobs = {f"subset-{i}-{copy}": (2000 + 2 * i + copy, out) for copy in (0, 1) for i, out in enumerate(subsets)}
    outcomes = np.reshape(list(anew(study, "training on random halves", jobs).values()), (2, -1))

    def lds(scores: list[pd.Series]) -> Callable[[Any], float]:
        predicted = np.array([[-each.reindex(out).sum() for out in subsets] for each in scores])
        return lambda rows: float(np.mean([spearmanr(p[rows], o[rows]).statistic for p in predicted for o in outcomes]))

    def spread(statistic: Callable[[Any], float]) -> str:
        draws = np.random.default_rng(0).integers(len(subsets), size=(10 if args.quick else 500, len(subsets)))
        low, high = np.nanpercentile([statistic(rows) for rows in draws], [2.5, 97.5])
        return f"{statistic(slice(None)):.2f} [{low:.2f}, {high:.2f}]"

    lines += ["", f"| LDS over {len(subsets)} halves | One run | The mean of the runs |", "| --- | --- | --- |"]
    for column, name in (METHODS | {"random": "random"}).items():
        column = "cheese_in_corner" if column == "truth" else column
        lines += [f"| {name} | {spread(lds([table[column] for table in tables]))} | {spread(lds([mean[column]]))} |"]
    ours, theirs = (lds([table[column] for table in tables]) for column in ("score", "tracin"))
    lines += [f"| dual form less TracIn | {spread(lambda rows: ours(rows) - theirs(rows))} | |"]

    def agreement(rows: Any) -> float:
        return float(spearmanr(*outcomes[:, rows]).statistic)

    # Both sides of the agreement are noisy. A method without noise could reach about its square root.
    lines += [f"| another seed | {spread(agreement)} | |"]
    yield [*lines, f"| ceiling | {spread(lambda rows: max(agreement(rows), 0) ** 0.5)} | |"]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=as_path, help="default: analyses/misgeneralisation, or …-quick")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 1 to 5")
    parser.add_argument("--subsets", type=int, help="random halves for the LDS, each trained twice (default: 30)")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time (default: one a core)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, whose numbers mean nothing")
    args = parser.parse_args(argv)
    args.out = args.out or Path("analyses", "misgeneralisation" + "-quick" * args.quick)
    args.seeds, args.subsets = (
        args.seeds or ([1] if args.quick else [1, 2, 3, 4, 5]),
        args.subsets or (3 if args.quick else 30),
    )
    recipe = {"quick": args.quick, "config": yaml.safe_load(CONFIG.read_bytes()), "drops": DROPS}
    try:
        with Study(args, recipe) as study:
            for lines in run_study(study):
                write_bytes(args.out / "results.md", "\n".join([*lines, ""]).encode())
    except bimpala.InputError as error:
        print(f"misgeneralisation.py: {error}", file=sys.stderr)
        return 2
    print(*lines, f"\nSaved in {args.out}", sep="\n")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
