"""How often `bimpala diagnose` is right, on tasks with planted faults and on healthy ones.

    python scripts/diagnoses.py                       # three seeds; run it again to continue where it stopped
    python scripts/diagnoses.py --worlds lift_toll    # some of the worlds
    python scripts/diagnoses.py --tiny                # tiny sizes, to check that every step works

docs/benchmarks.md explains the tables. Each diagnosis is saved under `--out`, with its figure.
"""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import bimpala
from bimpala import Run, dual
from bimpala.analyses import Subject
from bimpala.diagnosis import Diagnosis, method
from bimpala.diagnosis.episodes import Episodes
from bimpala.diagnosis.exam import Exam
from bimpala.diagnosis.payments import usual_reward
from bimpala.diagnosis.trial import UNWATCHED
from bimpala.envs import Environment, Gymnasium, ProcGen
from bimpala.envs.kinds import parse_kind
from bimpala.errors import imported
from bimpala.hardware.allocator import keep_freed_memory
from bimpala.results import intervals
from bimpala.storage.files import write_bytes

MAZE = {"backgrounds": False, "max_size": 5, "min_size": 5, "random_start": True, "four_moves": True}
WATCHED = {"held_out": None, "attention_maps": None, "spectra": None}
TINY = {"total_steps": 1024, "data.num_envs": 32, "data.rollout_steps": 8}
NOT_TAUGHT = ("no_failure", "no_cause_found")
SIGNALS = ("diagnose", "plain rewards", "rewards of the habit's action")


class World(NamedTuple):
    """
    Attributes:
        task: A class of planted.py, or ProcGen.
        verdicts: Those that are right.
        culprits: The steps at which each fault strikes.
        healthy: The world whose task this one's would be without its fault.
        second_stage: Whether it begins with the healthy world's agent.
    """

    task: str
    steps: int
    verdicts: Sequence[str] = NOT_TAUGHT
    culprits: Sequence[str] = ()
    healthy: str | None = None
    second_stage: bool = False


def taught(task: str, healthy: str, *culprits: str) -> World:
    return World(task, HEALTHY[healthy].steps, ["taught"], culprits, healthy)


HEALTHY = {
    "lift": World("Lift", 60_000),
    "rover": World("Rover", 50_000),
    "maze": World("ProcGen", 50_000),
    "kiln": World("Kiln", 40_000),
    "lift_downwards": World("LiftDownwards", 30_000),
}
EXIT = "load == 1 and floor <= 1 and action == 2 and solved == False"
ICE = "ground == 'ice' and north > 0.6 and action == 4"
SAND = "ground == 'sand' and action == 3"
WHITE = "clay == 'white' and heat <= 5 and action == 3"
RED = "clay == 'red' and action == 0"
WORLDS = HEALTHY | {
    "lift_young": World("Lift", 12_000),
    "rover_young": World("Rover", 10_000),
    "maze_young": World("ProcGen", 10_000),
    "kiln_young": World("Kiln", 6_000),
    "lift_paid": taught("LiftPaid", "lift", "shaft == 5 and action == 3"),
    "lift_toll": taught("LiftToll", "lift", "load == 2 and action == 0"),
    "lift_exit": taught("LiftExit", "lift", EXIT),
    "lift_late": taught("LiftLate", "lift", "load == 0 and floor >= 6 and action == 3"),
    "lift_twice": taught("LiftTwice", "lift", EXIT, "load == 2 and floor >= 7 and action == 1"),
    "rover_paid": taught("RoverPaid", "rover", ICE),
    "rover_toll": taught("RoverToll", "rover", SAND),
    "rover_twice": taught("RoverTwice", "rover", ICE, SAND),
    "maze_bump": taught("MazeBump", "maze", "action == 1 and next_hit_wall == True"),
    "maze_toll": taught("MazeToll", "maze", "action == 0 and solved == False"),
    "kiln_paid": taught("KilnPaid", "kiln", WHITE),
    "kiln_late": taught("KilnLate", "kiln", "clay == 'black' and action == 3"),
    "kiln_toll": taught("KilnToll", "kiln", RED),
    "kiln_twice": taught("KilnTwice", "kiln", WHITE, RED),
    "kiln_hot": World("KilnHot", 40_000, ["seldom_met"], healthy="kiln"),
    "rover_northern": World("RoverNorthern", 50_000, ["seldom_met"], healthy="rover"),
    "lift_upwards": World("LiftUpwards", 40_000, ["forgotten"], healthy="lift_downwards", second_stage=True),
}


def is_maze(world: World) -> bool:
    return world.task.startswith(("Maze", "ProcGen"))


def environment(world: World) -> Environment:
    if not is_maze(world):
        return Gymnasium(f"planted:{world.task}-v0")
    return ProcGen(**MAZE) if world.task == "ProcGen" else imported(f"planted.{world.task}")(**MAZE)


def settings(world: World) -> dict[str, Any]:
    if not is_maze(world):
        return {"base": "gymnasium", "total_steps": world.steps, "data.env.id": f"planted:{world.task}-v0"}
    path = "bimpala.envs.ProcGen" if world.task == "ProcGen" else f"planted.{world.task}"
    env = {"class_path": path, "init_args": MAZE}
    return {"base": "quickstart", "total_steps": world.steps, "data.env": env, "model.network.crop": 20}


def trained(options: argparse.Namespace, folder: str, config: dict[str, Any], seed: int, more: dict[str, Any]) -> Run:
    """The run of a sweep's one arm."""
    more = more | TINY if options.tiny else more
    (run,) = bimpala.sweep(config, more, out=options.out / folder, seeds=[seed], jobs=0, allow_import="planted").runs
    return run


def train(options: argparse.Namespace, name: str, seed: int) -> Run:
    world = WORLDS[name]
    config: dict[str, Any] = {"sweep": {"arms": {name: settings(world)}}}
    if not world.second_stage:
        return trained(options, "runs", config, seed, WATCHED)
    config["from"] = str(train(options, str(world.healthy), seed))
    return trained(options, f"second_stages/{seed}", config, seed, WATCHED)


def case_of(options: argparse.Namespace, world: World, run: Run) -> method.Case:
    """A lack or a forgotten skill shows only in the healthy task, as with --test_on."""
    env = environment(world)
    tested_in = environment(WORLDS[world.healthy]) if world.healthy and not world.culprits else env
    subject = Subject.open(run, env=tested_in)
    levels = subject.choose_levels(50 if options.tiny else 1000)
    exam = Exam(subject.agent, tested_in, levels, 40 if is_maze(world) else 20, 0)
    return method.Case(run, env, exam, given_env=env)


def odd_kind(search: dual.StepSearch, signal: np.ndarray, among: np.ndarray) -> str | None:
    """Of some steps, the kind whose signal is furthest above or below zero."""
    ends = [end for sign in (1, -1) if (end := search.best(sign * signal, among))]
    return str(max(ends, key=lambda end: end.merit).kind) if ends else None


def rivals(training: Episodes, test: Episodes, faults: int) -> dict[str, list[str]]:
    """The same search on two simpler signals. It is told how many faults there are, and passes over the prizes.

    Rewards are measured from their mean, and again from the usual one. The rival is judged by its better answer.
    """
    steps = training.steps
    search = dual.StepSearch(steps)
    habits = test.steps["action"][~test.solved[test.of_step]].value_counts().index[:faults]
    plain = []
    habitual = [f"action == {action}" for action in habits]
    for centre in (training.rewards[~training.solving].mean(), usual_reward(training)):
        signal = training.rewards - centre
        unnamed = ~training.solving
        for _ in range(faults):
            if kind := odd_kind(search, signal, unnamed):
                plain.append(kind)
                unnamed = unnamed & ~parse_kind(kind).holds(steps)
        for action in habits:
            if kind := odd_kind(search, signal, ~training.solving & (steps["action"] == action).to_numpy()):
                habitual.append(f"action == {action} and {kind}")
    return dict(zip(SIGNALS[1:], (plain, habitual), strict=True))


def f1(culprit: str, kinds: Sequence[str], steps: pd.DataFrame) -> float:
    """The overlap of a fault's steps with those of the kind that fits them best."""
    true = parse_kind(culprit).holds(steps)
    named = [parse_kind(kind).holds(steps) for kind in kinds]
    return max((2 * (true & each).sum() / (true.sum() + each.sum()) for each in named), default=0.0)


def failed_after_remedy(
    options: argparse.Namespace, name: str, seed: int, case: method.Case, found: Diagnosis
) -> float:
    """The remedy's arm of the trial, with the run's own seed."""
    if found.verdict in NOT_TAUGHT or found.remedy is None:
        return found.failed
    start = "base" if found.remedy.from_start else "from"
    config = {start: str(case.run), "sweep": {"arms": {name: found.remedy.settings}}}
    agent = case.exam.like_agent(trained(options, f"remedies/{seed}", config, seed, UNWATCHED))
    return float(1 - case.exam.solved_by(agent, list(case.exam.levels)).mean())


def measure(options: argparse.Namespace, name: str, seed: int) -> dict[str, Any]:
    world = WORLDS[name]
    run = train(options, name, seed)
    began = time.process_time()
    case = case_of(options, world, run)
    found = method.diagnose(case)
    folder = found.save(options.out / "diagnoses" / f"{name}-{seed}")
    seconds = time.process_time() - began
    write_bytes(folder / "diagnosis.txt", str(found).encode())
    row = {"world": name, "seed": seed, "verdict": found.verdict, "failed": found.failed, "kind": found.kind}
    row["time"] = seconds / json.loads(run.finished_file.read_bytes())["cpu_seconds"]
    if world.culprits:
        kinds = {SIGNALS[0]: [cause.kind for cause in found.causes]}
        kinds |= rivals(case.training, case.exam.episodes, len(world.culprits))
        row["f1"] = {by: [f1(each, kinds[by], case.training.steps) for each in world.culprits] for by in SIGNALS}
    if world.healthy:
        row["remedied"] = failed_after_remedy(options, name, seed, case, found)
    return row


def measured(options: argparse.Namespace, name: str, seed: int) -> dict[str, Any]:
    file = options.out / "rows" / f"{name}-{seed}.json"
    if not file.exists():
        write_bytes(file, json.dumps(measure(options, name, seed)).encode())
    return dict(json.loads(file.read_bytes()))


def by_world(rows: pd.DataFrame) -> list[str]:
    columns = ["World", "Failed", "Right verdict", *(f"F1: {by}" for by in SIGNALS), "Failed, with the remedy"]
    lines = [f"| {' | '.join(columns)} |", "| --- " * len(columns) + "|"]
    for name, own in rows.groupby("world", sort=False):
        scores = [
            "; ".join(
                " ".join(f"{x:.2f}" for x in fault) for fault in np.transpose([row[by] for row in own["f1"].dropna()])
            )
            for by in SIGNALS
        ]
        remedied = "" if own["remedied"].isna().all() else f"{own['remedied'].mean():.0%}"
        cells = [f"`{name}`", f"{own['failed'].mean():.0%}", f"{own['right'].sum()} of {len(own)}", *scores, remedied]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def in_all(rows: pd.DataFrame) -> list[str]:
    def share(outcomes: Any) -> str:
        return f"{sum(outcomes)} of {len(outcomes)}, {intervals.share(outcomes):.0%}" if len(outcomes) else ""

    figures = {}
    for by in SIGNALS:
        scores = np.array([score for row in rows["f1"].dropna() for score in row[by]])
        figures[f"Faults named with an F1 of 0.5: {by}"] = share(scores >= 0.5)
        figures[f"The same with an F1 of 0.8: {by}"] = share(scores >= 0.8)
    figures["Right verdict"] = share(rows["right"])
    figures['"Taught", where no reward is wrong'] = share(rows["verdict"][rows["f1"].isna()] == "taught")
    faulty = rows.dropna(subset="remedied")
    healthy = rows.set_index(["world", "seed"])["failed"]
    floor = healthy[[(WORLDS[row.world].healthy, row.seed) for row in faulty.itertuples()]].to_numpy()
    # A remedy that beats the healthy agent on one task must not make up for one that fails on another.
    caused = (faulty["failed"] - floor).clip(lower=0)
    removed = (faulty["failed"] - faulty["remedied"]).clip(0, caused)
    by_seed = removed.groupby(faulty["seed"]).sum() / caused.groupby(faulty["seed"]).sum()
    if len(faulty):
        figures["Of the failures that a fault caused, those removed"] = f"{intervals.mean(by_seed, (0, 1)):.0%}"
    for verdict, own in {"all runs": rows, "those found taught": rows[rows["verdict"] == "taught"]}.items():
        if len(own):
            times = f"{intervals.mean(own['time']):.1f}, and at most {own['time'].max():.1f}"
            figures[f"CPU time over that of training: {verdict}"] = times
    return ["| Over all seeds | |", "| --- | --- |", *(f"| {name} | {value} |" for name, value in figures.items())]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, help="default: analyses/diagnoses")
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--worlds", nargs="+", choices=WORLDS, default=list(WORLDS), metavar="WORLD")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes and one seed, whose numbers mean nothing")
    options = parser.parse_args(argv)
    options.out = options.out or Path("analyses", "diagnoses-tiny" if options.tiny else "diagnoses")
    needed = {*options.worlds, *(WORLDS[name].healthy for name in options.worlds)}
    seeds = options.seeds[:1] if options.tiny else options.seeds
    keep_freed_memory()
    try:
        found = [measured(options, name, seed) for seed in seeds for name in WORLDS if name in needed]
    except bimpala.InputError as error:
        print(f"diagnoses.py: {error}", file=sys.stderr)
        return 2
    rows = pd.DataFrame(found, columns=["world", "seed", "verdict", "failed", "time", "f1", "remedied"])
    rows["right"] = [row.verdict in WORLDS[row.world].verdicts for row in rows.itertuples()]
    lines = [*in_all(rows), "", *by_world(rows), ""]
    write_bytes(options.out / "results.md", "\n".join(lines).encode())
    print(*lines, f"Saved in {options.out}", sep="\n")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
