"""A mouse that fails rare mazes: find the kind of level that it lacked, train on more of it, and compare other cures.

    python scripts/cure.py                 # corner_rare, five seeds; run it again to continue where it stopped
    python scripts/cure.py --unplanted     # the quickstart, and its largest mazes
    python scripts/cure.py --arms true evaluation usual   # some of the cures, set against the first
    python scripts/cure.py --quick         # tiny sizes, to check that every step works

The table and the picture go to `--out`. docs/benchmarks.md explains them.
"""

import argparse
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from drawings.cure import plot_cure
from studies import Study
from torch.func import functional_call, jvp

import bimpala
from bimpala import Run, dual, envs
from bimpala.analyses.behaviours import ask_behaviour
from bimpala.analyses.subject import Subject
from bimpala.dual.kinds import ScoredKind, fact_names, find_kinds
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.learner import Snapshot
from bimpala.dual.replay.updates import Updates
from bimpala.envs.behaviours import Behaviour
from bimpala.envs.kinds import Comparison
from bimpala.envs.policy_map import policy_map
from bimpala.hardware.cores import usable_cores
from bimpala.ppo.learn import ppo_loss
from bimpala.results import intervals
from bimpala.storage.files import atomic, write_bytes
from bimpala.storage.paths import as_path

TEST_LEVELS = 3_000_000  # where the mazes begin that no question uses
SEARCHED_LEVELS = 2_000_000
MAX_STEPS = 40
CHECKPOINTS = 10
LEVEL_REPLAY = {"share": 0.5, "temperature": 1.0}
UNWATCHED = {"held_out": None, "spectra": None, "attention_maps": None, "trainer.enable_progress_bar": False}
QUICK = {"total_steps": 256, "data.num_envs": 32, "data.minibatch_size": 64, "data.env.num_levels": 300}
ARMS = {
    "found": "more of the kind found",
    "uniform": "uniform levels",
    "replay": "prioritised level replay",
    "true": "more of the true kind",
    "random": "more of a random kind",
    "tracin": "more of the kind that TracIn finds",
    "evaluation": "more of the kind that is failed, in both sorts of maze",
    "usual": "more of the kind that is failed, in the usual mazes",
}
ATTRIBUTED = {"found", "random", "tracin"}  # the arms that need the table of scores


class Failure(NamedTuple):
    """An agent, the kind of level that it fails, what to attribute, how to make test mazes, and the cures to try."""

    config: str
    kind: str
    question: dict[str, Any]
    mazes: dict[str, dict[str, Any]]
    arms: tuple[str, ...]
    tuning_steps: int


PLANTED = Failure(
    "corner_rare",
    "cheese_in_corner == False",
    {"given": "corner"},
    {"cheese elsewhere": {"corner_share": 0.0}, "cheese in the corner": {"corner_share": 1.0}},
    tuple(ARMS),
    200_000,
)
UNPLANTED = Failure(
    "quickstart",
    "size == 7",
    {"given": "shortest_path", "kind": "size == 7"},
    {"7×7": {"min_size": 7}, "smaller": {"max_size": 5}},
    ("found", "uniform"),
    100_000,
)


def folder(options: argparse.Namespace, name: str) -> Path:
    return options.out / "runs" / name


def solved(options: argparse.Namespace, run: Run) -> dict[str, float]:
    """The share of each sort of maze that a run's agent solves."""
    agent = run.agent()
    usual = envs.ProcGen.of(agent).options
    playing = {"levels": 8 if options.quick else 500, "start_level": TEST_LEVELS, "max_steps": MAX_STEPS}
    return {
        name: envs.evaluate(agent, env=envs.ProcGen(**usual | changes), **playing).solved.mean
        for name, changes in options.failure.mazes.items()
    }


def train(options: argparse.Namespace, name: str, seed: int) -> dict[str, float]:
    settings = UNWATCHED | {"seed_everything": seed} | (QUICK if options.quick else {})
    if not folder(options, name).is_symlink():  # a link to a finished run of this config and seed stands in for it
        bimpala.fit(options.failure.config, settings, run_dir=folder(options, name), resume=True)
    return solved(options, Run(folder(options, name)))


def tune(options: argparse.Namespace, name: str, base: str, seed: int, cure: dict[str, Any]) -> dict[str, float]:
    """Train on from a run, with another seed, so that it meets other levels than before."""
    settings = UNWATCHED | {"recorder": None, "tape": None, "seed_everything": 1000 + seed} | cure
    settings["total_steps"] = QUICK["total_steps"] if options.quick else options.failure.tuning_steps
    run = bimpala.fit((), settings, start_from=folder(options, base), run_dir=folder(options, name), resume=True)
    return solved(options, run)


def asked(options: argparse.Namespace, run: Run) -> Behaviour:
    return ask_behaviour(subject=Subject.open(run), **options.failure.question)[1]


def helpful_kind(behaviour: Behaviour, table: pd.DataFrame) -> ScoredKind | None:
    """The kind that moved the behaviour the right way."""
    kinds = find_kinds(table)
    return next(iter(kinds.supporting if behaviour.desirable else kinds.opposing), None)


def explain(options: argparse.Namespace, name: str, seed: int) -> dict[str, Any]:
    run = Run(folder(options, name))
    behaviour = asked(options, run)
    (answer,) = dual.attribute(run, dual.behaviour(run.agent(), behaviour.frames, behaviour.measure), frames=False)
    table = answer.table("level")
    dual.write_table(table, options.out / f"levels-{name}.parquet")
    found = helpful_kind(behaviour, table)
    return {
        "kinds": {"found": found and found.kind, "random": random_kind(table[fact_names(table)], seed)},
        "found": found and vars(found),
        "levels": len(table),
        "behaviour": answer.output,
        "residual": answer.residual,
    }


def explain_by_tracin(options: argparse.Namespace, name: str) -> str | None:
    run = Run(folder(options, name))
    behaviour = asked(options, run)
    table = pd.read_parquet(options.out / f"levels-{name}.parquet")
    found = helpful_kind(behaviour, table.assign(score=table["level"].map(tracin(run, behaviour))))
    return found.kind if found else None


def explain_by_evaluation(options: argparse.Namespace, name: str, usual: bool = False) -> str | None:
    """The same search for kinds, on nothing but which levels the agent fails: of each sort of maze, or the usual."""
    run = Run(folder(options, name))
    agent = run.agent()
    sorts = [{}] if usual else list(options.failure.mazes.values())
    count = 20 if options.quick else 5000 // len(sorts)
    tables = []
    for number, changes in enumerate(sorts):
        env = envs.ProcGen(**envs.ProcGen.of(agent).options | changes)
        levels = range(SEARCHED_LEVELS + number * count, SEARCHED_LEVELS + (number + 1) * count)
        played = envs.play(agent, levels, max_steps=MAX_STEPS, env=env, keep_frames=False)
        failed = [float(not each.solved) for each in played]
        tables.append(pd.DataFrame({"level": levels, "score": failed}).assign(**env.facts(levels)))
    table = pd.concat(tables, ignore_index=True)[["level", "score", *run.env.facts([0])]]  # those that it can draw by
    return next((each.kind for each in find_kinds(table).supporting), None)


def explain_by_usual_levels(options: argparse.Namespace, name: str) -> str | None:
    return explain_by_evaluation(options, name, usual=True)


def tracin(run: Run, behaviour: Behaviour) -> pd.Series:
    """Σ rate · ⟨∇ behaviour, −∇ a sample's loss⟩ through all layers, by level, at each sample's nearest checkpoint."""
    experience = Experience(run)
    agent = run.agent()
    weights = dict(agent.named_parameters())
    updates = Updates(experience, torch.device("cpu"))
    end = experience.pieces[-1].last
    starts = [iteration for iteration in experience.snapshots if iteration < end]
    checkpoints = np.array([part[len(part) // 2] for part in np.array_split(starts, CHECKPOINTS) if len(part)])
    loaded = None
    scores = []
    for first, last in pairwise([*starts, end]):
        if (nearest := int(checkpoints[abs(checkpoints - first).argmin()])) != loaded:
            agent.load_state_dict(Snapshot(experience, loaded := nearest).weights)
            value = behaviour.measure(*agent(behaviour.frames)).mean()
            gradient = torch.autograd.grad(value, list(weights.values()), materialize_grads=True)
        for update in updates.between(first, last):
            for batch in update.batches():

                def losses(own: dict[str, torch.Tensor], batch: Any = batch) -> torch.Tensor:
                    return ppo_loss(*functional_call(agent, own, batch["frames"]), batch, **experience.settings.loss)[0]

                with torch.no_grad():
                    slopes = jvp(losses, (weights,), (dict(zip(weights, gradient, strict=True)),))[1]
                levels = experience.describe(batch["id"].numpy())["level"]
                scores.append(pd.Series(-update.plan.lr * slopes.numpy(), levels))
    return pd.concat(scores).groupby(level=0).sum()


def random_kind(facts: pd.DataFrame, seed: int) -> str:
    """One value of one fact, which at least five levels have."""
    random = np.random.default_rng(seed)
    fact = str(random.choice([name for name in facts if facts[name].nunique() > 1]))
    counts = facts[fact].value_counts().sort_index()
    return str(Comparison(fact, "==", random.choice(counts.index[counts >= 5]).item()))


def cures(options: argparse.Namespace, kinds: dict[str, str | None]) -> dict[str, dict[str, Any]]:
    """Each arm's settings. Where no kind stood out, there is nothing to train more on."""
    arms = {arm: {"data.env.more_of": kind} if kind else {} for arm, kind in kinds.items()}
    arms |= {
        "uniform": {},
        "replay": {"data.level_replay": LEVEL_REPLAY},
        "true": {"data.env.more_of": options.failure.kind},
    }
    return {arm: arms[arm] for arm in options.arms if arm in arms}


def run_study(study: Study) -> list[str]:
    options = study.options
    seeds = {f"base-{seed}": seed for seed in options.seeds}
    before = study.do("training", train, {name: (seed,) for name, seed in seeds.items()})

    def tuned(kinds: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
        jobs: dict[str, tuple[Any, ...]] = {}
        names: dict[str, list[str]] = {}
        for base, seed in seeds.items():
            for arm, cure in cures(options, kinds[base]).items():
                job = base, seed, cure
                name = next((name for name, other in jobs.items() if other == job), f"{arm}-{seed}")  # the same run
                jobs[name] = job
                names.setdefault(arm, []).append(name)
        results = study.do("training on", tune, jobs)
        return {arm: [results[name] | {"run": name} for name in own] for arm, own in names.items()}

    kinds: dict[str, Any] = {name: {"kinds": {}} for name in seeds}
    if ATTRIBUTED & set(options.arms):
        kinds = study.do("attributing", explain, {name: (seed,) for name, seed in seeds.items()})
    rivals = {"tracin": explain_by_tracin, "evaluation": explain_by_evaluation, "usual": explain_by_usual_levels}
    for arm, rival in rivals.items():
        if arm in options.arms:
            for name, kind in study.do(f"finding a kind by {arm}", rival, dict.fromkeys(seeds, ())).items():
                kinds[name]["kinds"][arm] = kind
    after = tuned({name: each["kinds"] for name, each in kinds.items()})
    if "found" in after:
        draw(options, list(before.values()), after, kinds)
    return report(options, list(before.values()), after, kinds)


def report(
    options: argparse.Namespace, before: list[Any], after: dict[str, list[Any]], kinds: dict[str, Any]
) -> list[str]:
    failed, others = options.failure.mazes
    first = options.arms[0]

    def column(results: list[Any], mazes: str) -> np.ndarray:
        return np.array([each[mazes] for each in results])

    lines = [
        f"| Share solved | {failed} | {others} | {failed}: {ARMS[first]}, less this |",
        "| --- | --- | --- | --- |",
    ]
    for name, results in {"before": before, **{ARMS[arm]: results for arm, results in after.items()}}.items():
        shares = [f"{intervals.mean(column(results, mazes), (0, 1)):.3f}" for mazes in (failed, others)]
        lead = intervals.mean(column(after[first], failed) - column(results, failed))
        lines.append(f"| {name} | {' | '.join(shares)} | {'' if results is after[first] else format(lead, '+.3f')} |")
    if "uniform" in after:
        cost = intervals.mean(column(after[first], others) - column(after["uniform"], others))
        lines += ["", f"{others}: {ARMS[first]}, less uniform levels: {cost:+.3f}"]
    lines.append("")
    return lines + [f"- {name}: {each}" for name, each in kinds.items()]


def draw(
    options: argparse.Namespace, before: list[Any], after: dict[str, list[Any]], explained: dict[str, Any]
) -> None:
    """The first seed, in the first large test maze that it fails and that the cured agent solves by a long way."""
    seed = options.seeds[0]
    agents = [Run(folder(options, name)).agent() for name in (f"base-{seed}", after["found"][0]["run"])]
    failed, changes = next(iter(options.failure.mazes.items()))
    env = envs.ProcGen(**envs.ProcGen.of(agents[0]).options | changes | {"min_size": 7})
    levels = range(TEST_LEVELS, TEST_LEVELS + 100)
    first, second = (envs.play(agent, levels, max_steps=MAX_STEPS, env=env, keep_frames=False) for agent in agents)
    telling = (a.level for a, b in zip(first, second, strict=True) if b.solved and not a.solved and len(b.actions) > 6)
    maze = env.maze(next(telling, TEST_LEVELS))
    shown = {"before": before} | {ARMS[arm]: after[arm] for arm in ("uniform", "replay", "found") if arm in after}
    shares = {name: [each[failed] for each in results] for name, results in shown.items()}
    found = explained[f"base-{seed}"]
    if found["found"]:
        failing, cured = (policy_map(agent, maze) for agent in agents)
        figure = plot_cure(failing, ScoredKind(**found["found"]), found["levels"], cured, shares, ARMS["found"])
        with atomic(options.out / "cure.png") as scratch:
            figure.savefig(scratch, dpi=120)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=as_path, help="default: analyses/cure-<config>")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 1 to 5, or 1 to 3 with --unplanted")
    parser.add_argument("--unplanted", action="store_true", help="the quickstart's failure on its largest mazes")
    parser.add_argument("--arms", nargs="+", choices=ARMS, help="the cures to try (default: all)")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="runs at a time (default: one a core)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, whose numbers mean nothing")
    options = parser.parse_args(argv)
    options.failure = UNPLANTED if options.unplanted else PLANTED
    options.arms = options.arms or options.failure.arms
    options.out = options.out or Path("analyses", f"cure-{options.failure.config}" + "-quick" * options.quick)
    options.seeds = options.seeds or list(range(1, 2 if options.quick else 4 if options.unplanted else 6))
    try:
        with Study(options, {"config": options.failure.config, "quick": options.quick}) as study:
            lines = run_study(study)
    except bimpala.InputError as error:
        print(f"cure.py: {error}", file=sys.stderr)
        return 2
    write_bytes(options.out / "results.md", "\n".join([*lines, ""]).encode())
    print(*lines, f"\nSaved in {options.out}", sep="\n")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
