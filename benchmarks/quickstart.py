"""The quickstart as whole commands: its time, memory and size, what its agents solve, and a decision's attribution.

python benchmarks/quickstart.py [--seeds 1 2 3] [--out logs/benchmark]

The test mazes begin at level 5,000,000, where none has chosen a setting.
"""

import json
from pathlib import Path

from measure import TINY_FIT, Job, folder_bytes, parser, race

import bimpala
from bimpala import envs
from bimpala.results import intervals

options = parser(__doc__)
options.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
options.add_argument("--out", type=Path, default=Path("logs/benchmark"))
args = options.parse_args()
if args.tiny:
    args.out /= "tiny"
    args.seeds = args.seeds[:1]
PLAY = {"levels": 2 if args.tiny else 2000, "start_level": 5_000_000, "max_steps": 40}


def command(*words):
    (job,) = race(Job("-m", "bimpala", *words))
    return job


def solved(policy, env):
    largest = envs.ProcGen(**env.options | {"min_size": 7})
    return [envs.evaluate(policy, env=each, **PLAY).solved for each in (env, largest)]


print("| Agent | Solved | Solved, of 7×7 | Time | Peak memory | Run folder |\n| --- | --- | --- | --- | --- | --- |")
shares = []
for seed in args.seeds:
    folder = args.out / f"seed-{seed}"
    sizes = TINY_FIT if args.tiny else []
    job = command("fit", "--config=quickstart", f"--seed_everything={seed}", "--run_dir", folder, *sizes)
    run = bimpala.Run(folder)
    usual, largest = solved(run.agent(), run.env)
    shares.append(usual.mean)
    costs = f"{job.seconds:.0f} s | {job.peak_gb:.2f} GB | {folder_bytes(folder) / 1e9:.2f} GB"
    print(f"| Seed {seed} | {usual:.3f} | {largest:.3f} | {costs} |", flush=True)
usual, largest = solved(envs.random_policy(run.env), run.env)
print(f"| Random actions | {usual:.3f} | {largest:.3f} | | | |")
print(f"\nOver the seeds: {intervals.mean(shares, (0, 1)):.3f}\n")

print("| One decision | Time | Residual |\n| --- | --- | --- |")
first = args.out / f"seed-{args.seeds[0]}"
questions = {"The logit": [], "With a table": ["--table", args.out / "levels.csv"], "At fc": ["--site=fc"]}
for name, words in questions.items():
    job = command("attribute", first, "--level=1000009", "--json", *words)
    print(f"| {name} | {job.seconds:.1f} s | {json.loads(job.stdout)['residual']:.0e} |", flush=True)
