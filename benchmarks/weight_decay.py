"""Whether weight decay gives the quickstart's agent a policy of low rank.

    python benchmarks/weight_decay.py  # run it again to continue
    bimpala compare logs/weight_decay

Every figure is a mean over seeds, with Student's 95% interval, and then each seed's own.
"""

from collections import defaultdict
from pathlib import Path

import torch
from measure import TINY_FIT, parser

import bimpala
from bimpala import eigen
from bimpala.envs import MOVES, ProcGen, evaluate, random_policy
from bimpala.results import intervals

DECAYS = [0, 0.5, 2]
TRAINING = ["--total_steps=150e3", "--data.workers=0", "--recorder=null", "--tape=null"]
TRAINING += ["--data.num_envs=64", "--data.minibatch_size=128"]
TRAINING += ["--held_out.times=1", "--spectra=null"]
PLAY = {"levels": 500, "start_level": 1_000_000, "max_steps": 40}


def measures(agent):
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
        DECAYS = DECAYS[-2:]
        TRAINING += TINY_FIT
        PLAY = {"levels": 2, "max_steps": 2}
    torch.set_num_threads(1)
    arms = {f"decay-{decay}": {"optimizer": "AdamW", "optimizer.weight_decay": decay} for decay in DECAYS}
    config = {"base": "quickstart", "sweep": {"seeds": args.seeds, "arms": arms}}
    trained = bimpala.sweep(config, TRAINING, out=args.out, jobs=0 if args.tiny else None)
    for decay, runs in zip(DECAYS, trained.arms.values(), strict=True):
        found = defaultdict(list)
        for run in runs.values():
            agent = run.agent()
            for name, value in measures(agent).items():
                found[name].append(value)
        print(f"weight decay {decay}")
        for name, values in found.items():
            mean = intervals.mean(values, (0, 1) if name.startswith("solved") else intervals.UNLIMITED)
            print(f"  {name:24} {mean:.3f}  ", *(f"{value:.3f}" for value in values), flush=True)
    env = ProcGen.of(agent)
    print(f"random actions solve {evaluate(random_policy(env), env=env, **PLAY).solved:.3f}")
