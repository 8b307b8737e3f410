"""How many 7×7 mazes each small config solves for its time; and how long Stable-Baselines3 takes to solve 0.85 of them.

    pip install ".[benchmarks]"
    python benchmarks/learning.py  # run it again to continue

Times are CPU seconds of training, over all threads. Ours include the recorder and the tape. Each agent plays 7×7 mazes
from level 5,000,000 on, for up to 40 steps, leaving out any whose walls and cheese its own training met.
"""

import json
import time
from itertools import compress
from pathlib import Path

import torch
from measure import TINY_FIT, parser
from sb3_ppo import like, policy_of
from stable_baselines3.common.callbacks import BaseCallback

import bimpala
from bimpala.envs import ProcGen
from bimpala.envs.evaluation import evaluate_on
from bimpala.envs.met import Met
from bimpala.hardware.allocator import keep_freed_memory
from bimpala.results import intervals

GOAL = 0.85
FIRST_LEVEL = 5_000_000
TESTS = 20  # in a run, evenly spaced
PATIENCE = 4  # Stable-Baselines3 is stopped at so many times our time
#: Settings for Stable-Baselines3 with its own CNN, in place of those of `maze_7x7`.
OWN_CNN = {"optimizer.lr": 1e-3, "total_steps": 500_000}
LARGEST = ProcGen("maze", backgrounds=False, min_size=7, max_size=7, random_start=True, four_moves=True)


def solved(policy, met, count):
    candidates = range(FIRST_LEVEL, FIRST_LEVEL + 2 * count)
    levels = list(compress(candidates, ~met.includes(LARGEST, candidates)))[:count]
    return evaluate_on(policy, levels, LARGEST, 40).solved.mean


def cpu_seconds(run):
    return json.loads(run.finished_file.read_text())["cpu_seconds"]


def our_time(run, count):
    """Until the first kept agent that reaches the goal, or None."""
    last = run.agent()
    for test in range(1, TESTS + 1):
        agent = run.agent(step=last.origin.steps * test // TESTS + run.settings["data.num_envs"])
        if solved(agent, last.origin.met(), count) >= GOAL:
            return cpu_seconds(run) * agent.origin.steps / last.origin.steps
    return None


class Tests(BaseCallback):
    """Stops training at the goal, or after `limit` seconds. The clock stands still during a test."""

    def __init__(self, games, every, limit, count):
        super().__init__()
        self.games = games
        self.every = every
        self.limit = limit
        self.count = count
        self.due = every
        self.met = Met()
        self.seconds = 0.0
        self.share = 0.0
        self.started = time.process_time()

    def _on_step(self):
        spent = self.seconds + time.process_time() - self.started
        if self.num_timesteps < self.due and spent < self.limit:
            return True
        self.seconds = spent
        self.met = self.met.plus(self.games.env, self.games.levels)
        self.games.levels.clear()
        self.share = solved(policy_of(self.model, self.games), self.met, self.count)
        self.due += self.every
        self.started = time.process_time()
        return self.share < GOAL and spent < self.limit


def their_time(run, limit, count, own_cnn, changes):
    """The seconds at which it stopped, and the share that it then solved."""
    model, games = like(run, run.env, own_cnn=own_cnn, changes=changes)
    steps = changes.get("total_steps", run.agent().origin.steps)
    tests = Tests(games, steps // TESTS, limit, count)
    model.learn(steps, callback=tests)
    return tests.seconds, tests.share


def main():
    options = parser(__doc__)
    options.add_argument("--out", type=Path, default=Path("logs/learning"))
    options.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = options.parse_args()
    settings = ["--held_out=null", "--attention_maps=null", f"--keep_agents={TESTS}"]
    count = 2000
    own_cnn = OWN_CNN
    if args.tiny:
        args.out /= "tiny"
        args.seeds = args.seeds[:1]
        settings += TINY_FIT
        count = 4
        own_cnn = {}
    keep_freed_memory()
    torch.set_num_threads(1)
    arms = {name: {"base": name} for name in ("quickstart", "maze_7x7")}
    config = {"base": "quickstart", "sweep": {"seeds": args.seeds, "arms": arms}}
    trained = bimpala.sweep(config, settings, out=args.out, jobs=0).arms

    print("| Config | Solved | By seed | CPU seconds |\n| --- | --- | --- | --- |")
    for name, runs in trained.items():
        shares = [solved(run.agent(), run.agent().origin.met(), count) for run in runs.values()]
        seconds = ", ".join(f"{cpu_seconds(run):.0f}" for run in runs.values())
        by_seed = ", ".join(f"{share:.3f}" for share in shares)
        print(f"| `{name}` | {intervals.mean(shares, (0, 1)):.3f} | {by_seed} | {seconds} |", flush=True)

    print(f"\n| Seed | Seconds to {GOAL} | Stable-Baselines3, our network | Its own CNN |\n| --- | --- | --- | --- |")
    for seed, run in trained["maze_7x7"].items():
        ours = our_time(run, count // 4)
        cells = [str(seed), "not reached" if ours is None else f"{ours:.0f}"]
        for own, changes in ((False, {}), (True, own_cnn)):
            seconds, share = their_time(run, PATIENCE * (ours or cpu_seconds(run)), count // 4, own, changes)
            cells.append(f"{seconds:.0f}" if share >= GOAL else f"only {share:.2f} after {seconds:.0f}")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
