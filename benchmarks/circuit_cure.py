"""Two maze agents' circuits, where the way to the cheese and the way to the corner part.

python benchmarks/circuit_cure.py FAILING CURED [--figures FOLDER]

The number explained is the logit of the move towards the cheese, minus that of the move towards the corner. The figures
are of the first fork at which only the second agent takes the way to the cheese.
"""

from collections import defaultdict
from copy import copy
from pathlib import Path

import numpy as np
import torch
from measure import parser

import bimpala
from bimpala import eigen, envs, viz
from bimpala.eigen.circuits.decision import Policy
from bimpala.eigen.circuits.finding import pixel_maps
from bimpala.eigen.circuits.regions import regions
from bimpala.envs.base import HELD_OUT
from bimpala.envs.maze import render
from bimpala.envs.play import outputs
from bimpala.results import intervals


def forks(env, count):
    """One fork in each held-out maze whose cheese is away from the corner."""
    env = copy(env)
    env.corner_share = 0.0
    found, level = [], HELD_OUT
    while len(found) < count:
        maze = env.maze(level)
        placed = [maze.with_mouse(cell) for cell in maze.free if cell != maze.corner]
        if own := [each for each in placed if each.next_move() != each.next_move(maze.corner)]:
            found.append(own[np.random.default_rng(level).integers(len(own))])
        level += 1
    return found


def measure(agent, mazes, frames):
    """For each fork: whether the agent takes the way to the cheese, and what each region adds to that choice."""
    ways = [maze.next_move() for maze in mazes]
    maps = pixel_maps(agent, frames, ways) - pixel_maps(agent, frames, [maze.next_move(maze.corner) for maze in mazes])
    policy = Policy.of(agent, outputs(agent, frames)[0])
    numbers = defaultdict(list)
    numbers["takes the way to the cheese"] = [
        policy.names[i] == way for i, way in zip(policy.choices, ways, strict=True)
    ]
    for pixels, maze in zip(maps, mazes, strict=True):
        for name, region in regions(pixels, maze, agent.geometry).items():
            numbers[f"{name} adds"].append(region.score)
            numbers[f"{name}, share of the map"].append(region.share)
    return {name: np.array(own, float) for name, own in numbers.items()}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("agents", nargs="*", default=["maze_relu", "maze"])
    options.add_argument("--figures", type=Path)
    args = options.parse_args()
    torch.set_num_threads(1)
    first, second = agents = [bimpala.load(name) for name in args.agents]
    mazes = forks(envs.ProcGen.of(first), 2 if args.tiny else 300)
    frames = render(mazes)
    before, after = (measure(agent, mazes, frames) for agent in agents)
    for name in before:
        change = intervals.mean(after[name] - before[name])
        print(f"{name}: {before[name].mean():+.3f}, then {after[name].mean():+.3f}; the change is {change:+.3f}")
    if args.figures:
        i = int((after["takes the way to the cheese"] > before["takes the way to the cheese"]).argmax())
        maze = mazes[i]
        args.figures.mkdir(parents=True, exist_ok=True)
        for name, agent in zip(("failing", "cured"), agents, strict=True):
            found = eigen.circuit(agent, frames[i], action=maze.next_move(), versus=maze.next_move(maze.corner))
            viz.plot_circuit(found, maze=maze).savefig(args.figures / f"circuit-{name}.png", dpi=90)
