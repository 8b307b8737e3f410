"""Whether weight decay gives the quickstart's agent a policy of low rank; and that agent beside a ReLU one.

    python benchmarks/weight_decay.py        # run it again to continue
    bimpala compare logs/weight_decay/*-0-*  # Figure 4

Every figure is a mean over seeds, with Student's 95% interval, and then each seed's own.
"""

import contextlib
import sys
from collections import defaultdict
from pathlib import Path

import torch
from measure import TINY_FIT, parser

import bimpala
from bimpala import eigen
from bimpala.cli import main
from bimpala.envs import MOVES, ProcGen, evaluate, random_policy
from bimpala.results import intervals

AGENTS = [("bilinear", 0), ("bilinear", 0.5), ("bilinear", 2), ("relu", 0)]
TRAINING = ["--config=quickstart", "--total_steps=150e3", "--data.workers=0", "--recorder=null", "--tape=null"]
TRAINING += ["--data.num_envs=64", "--data.minibatch_size=128"]
TRAINING += ["--held_out.times=1", "--spectra=null"]
PLAY = {"levels": 500, "max_steps": 40}


def trained(folder, gate, decay, seed):
    options = [f"--model.network.gate={gate}", "--optimizer=AdamW", f"--optimizer.weight_decay={decay}"]
    with contextlib.redirect_stdout(sys.stderr):
        if status := main(["fit", *TRAINING, *options, f"--seed_everything={seed}", f"--run_dir={folder}", "--resume"]):
            raise SystemExit(status)
    return bimpala.load(folder)


def measures(agent):
    if not eigen.bilinear_sites(agent):
        return {"solved": evaluate(agent, **PLAY).solved.mean}
    study = eigen.ablate(agent, basis="actions", keep=[1], **PLAY)
    return {
        "solved": study.intact.solved.mean,
        "effective rank": float(eigen.decompose(agent, "fc", list(MOVES)).effective_rank.mean()),
        "solved, k = 1": study.top[0].solved.mean,
        "solved, k = 1, random": study.control[0].solved.mean,
    }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--out", type=Path, default=Path("logs/weight_decay"))
    options.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = options.parse_args()
    if args.tiny:
        args.out /= "tiny"  # so that a later call does not continue these runs
        args.seeds = args.seeds[:1]
        AGENTS = AGENTS[-2:]
        TRAINING += TINY_FIT
        PLAY = {"levels": 2, "max_steps": 2}
    torch.set_num_threads(1)
    for gate, decay in AGENTS:
        found = defaultdict(list)
        for seed in args.seeds:
            agent = trained(args.out / f"{gate}-{decay}-{seed}", gate, decay, seed)
            for name, value in measures(agent).items():
                found[name].append(value)
        print(f"{gate}, weight decay {decay}")
        for name, values in found.items():
            mean = intervals.mean(values, (0, 1) if name.startswith("solved") else intervals.UNLIMITED)
            print(f"  {name:24} {mean:.3f}  ", *(f"{value:.3f}" for value in values), flush=True)
    env = ProcGen.of(agent)
    print(f"random actions solve {evaluate(random_policy(env), env=env, **PLAY).solved:.3f}")
