"""Play with one eigenvector for each action: quickstart runs over training, and the bundled agent by size of maze.

python benchmarks/one_eigenvector.py RUN [RUN …]
"""

import measure
import numpy as np
import torch

import bimpala
from bimpala import eigen, envs
from bimpala.results import intervals

parser = measure.parser(__doc__)
parser.add_argument("runs", nargs="*", type=bimpala.Run, help="finished runs of the quickstart, with different seeds")
args = parser.parse_args()
torch.set_num_threads(1)


def carried(agent, frames):
    """The shares of a move's logit, by covariance over frames, that its first term and its first four carry."""
    x = eigen.layer_input(agent, "fc", frames)
    shares = []
    for move in envs.MOVES:
        terms = eigen.decompose(agent, "fc", move).contributions(x)
        terms -= terms.mean(dim=0)
        logit = terms.sum(dim=1)
        shares.append((logit @ terms / (logit @ logit)).cumsum(dim=0)[[0, 3]].tolist())
    return np.mean(shares, axis=0).tolist()


def study(agent, env, levels, max_steps):
    """Shares solved intact, with the top term and with a random one, and how well the top one keeps the logits."""
    levels, max_steps = (2, 2) if args.tiny else (levels, max_steps)
    playing = {"levels": levels, "start_level": 1_000_000, "max_steps": max_steps, "env": env}
    found = eigen.ablate(agent, basis="actions", keep=[1], **playing)
    episodes = envs.play(agent, range(2_000_000, 2_000_000 + min(levels, 100)), max_steps=min(max_steps, 8), env=env)
    frames = np.concatenate([episode.frames for episode in episodes])
    with torch.no_grad():
        whole, cut = (each(frames)[0] for each in (agent, eigen.truncate(agent, 1, basis="actions")))
    whole, cut = (logits - logits.mean(dim=1, keepdim=True) for logits in (whole, cut))
    correlation = float(torch.corrcoef(torch.stack([whole.flatten(), cut.flatten()]))[0, 1])
    rank = float(np.mean([eigen.decompose(agent, "fc", move).effective_rank for move in envs.MOVES]))
    solved = [each.solved.mean for each in (found.intact, found.top[0], found.control[0])]
    return [*solved, correlation, *carried(agent, frames), rank]


print("| Agent | Intact | One eigenvector | One at random | Logits: r | Carried by one | By four | Effective rank |")
print("| --- | --- | --- | --- | --- | --- | --- | --- |")
for step in list(args.runs[0].saved_agents())[-3:] if args.runs else ():
    seeds = np.array([study(run.agent(step), None, 500, 40) for run in args.runs])
    shares = [f"{intervals.mean(column, (0, 1)):.3f}" for column in seeds.T[:3]]
    others = [f"{column.mean():.2f}" for column in seeds.T[3:]]
    print(f"| Quickstart, step {step:,} | {' | '.join(shares + others)} |", flush=True)
for name, sizes in {"up to 7×7": {"max_size": 7}, "from 9×9": {"min_size": 9}}.items():
    numbers = study(bimpala.load("maze"), envs.ProcGen("maze", **sizes), 100, 60)
    print(f"| `maze`, {name} | {' | '.join(f'{number:.2f}' for number in numbers)} |", flush=True)
