"""Circuits against other rankings of the same nodes, where their pixel maps lie, and what one costs.

python benchmarks/circuits.py AGENT [--levels 200] [--frames 600]

The frames are drawn from the distinct frames of whole held-out episodes. Each method ranks the convolutions' nodes for
the logit of the frame's likeliest action. A decision survives if that action is still the likeliest.
"""

import resource
import time
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from measure import parser

import bimpala
from bimpala import eigen, envs
from bimpala.eigen.circuits.decision import Policy
from bimpala.eigen.circuits.finding import make_tracer, pixel_maps
from bimpala.eigen.circuits.interventions import knock_out, run_masked
from bimpala.eigen.circuits.regions import regions
from bimpala.envs.base import HELD_OUT
from bimpala.envs.maze import Maze
from bimpala.envs.play import outputs
from bimpala.results.intervals import clustered_mean

KEPT, LOST, PATH_STEPS = 50, 20, 8


def played(agent, levels, count, max_steps):
    """Frames, with the maze that each shows and its level."""
    env = envs.ProcGen.of(agent)
    found = {}
    for episode in envs.play(agent, range(HELD_OUT, HELD_OUT + levels), max_steps=max_steps):
        maze = Maze.of(env.make_level(episode.level))
        trail = maze.walk(episode.actions, four_moves=env.four_moves)
        for frame, cell in zip(episode.frames, trail, strict=False):
            found[episode.level, cell] = frame, maze.with_mouse(cell), episode.level
    rows = list(found.values())
    frames, mazes, numbers = zip(
        *(rows[i] for i in np.random.default_rng(0).permutation(len(rows))[:count]), strict=True
    )
    return torch.from_numpy(np.stack(frames)), mazes, np.array(numbers)


def scores(tracer, frames, *, held=False, scale=1.0):
    """Each node's value × the output's gradient by it, with all nodes scaled. [frame, node]"""
    sites = tracer.inner_sites
    trace = tracer.run(frames, held=held, change=lambda site, nodes: nodes * scale if site in sites else nodes)
    nodes = [trace.nodes[site] for site in sites]
    gradients = torch.autograd.grad(tracer.output(trace).sum(), nodes)
    return torch.cat([(x.detach() * g).flatten(1) for x, g in zip(nodes, gradients, strict=True)], dim=1) / scale


def top(tracer, ranking, count):
    chosen = torch.zeros_like(ranking, dtype=torch.bool).scatter_(1, ranking.topk(count).indices, True)
    parts = chosen.split([tracer.shapes[site].numel() for site in tracer.inner_sites], dim=1)
    return {site: x.unflatten(1, tracer.shapes[site]) for site, x in zip(tracer.inner_sites, parts, strict=True)}


def masks(tracer, frames):
    """For each test and method, the nodes that stay on."""
    at = partial(scores, tracer, frames)
    rankings = {"circuit": at(held=True), "gradient × activation": at()}
    # The path runs from all nodes off to all on, which is the change that the tests make.
    rankings["integrated gradients"] = sum(at(scale=(i + 0.5) / PATH_STEPS) for i in range(PATH_STEPS))
    rankings["random"] = torch.rand_like(rankings["circuit"])
    for method, ranking in rankings.items():
        yield f"with only the top {KEPT}", method, top(tracer, ranking.abs(), KEPT)
        yield f"with only the {KEPT} that add most", method, top(tracer, ranking, KEPT)
        yield f"without the top {LOST}", method, {site: ~x for site, x in top(tracer, ranking, LOST).items()}
    for method, held in (("circuit", True), ("gradient × activation", False)):
        yield f"without {LOST}, knocked out in turn", method, knock_out(tracer, frames, LOST, held=held)


def survival(agent, frames, levels, policy):
    same = defaultdict(lambda: np.zeros(len(frames)))
    for choice in policy.choices.unique().tolist():
        own = (policy.choices == choice).nonzero()[:, 0]
        tracer = make_tracer(agent, frames[own], policy.names[choice], dtype=torch.float32)
        for batch in tracer.batches(own, policy.names[choice]):
            for test, method, kept in masks(tracer, frames[batch]):
                same[test, method][batch.numpy()] = run_masked(tracer, frames[batch], kept)[1].choices == choice
    for (test, method), outcomes in sorted(same.items()):
        lead = clustered_mean(same[test, "circuit"] - outcomes, levels)
        gap = "" if method == "circuit" else f"; the circuit's minus this: {lead:+.2f}"
        print(f"{test}, {method}: {clustered_mean(outcomes, levels, (0, 1)):.2f}{gap}")


def shares(name, agent, frames, mazes, levels):
    policy = Policy.of(agent, outputs(agent, frames.numpy())[0])
    maps = pixel_maps(agent, frames, [policy.names[i] for i in policy.choices])
    found = [regions(pixels, maze, agent.geometry) for pixels, maze in zip(maps, mazes, strict=True)]
    for region in ("mouse", "cheese", "path"):
        share = clustered_mean([each[region].share for each in found], levels)
        area = np.mean([each[region].area for each in found])
        print(f"{name}, {region}: {share:.3f} of the map, {area:.3f} of the frame")


def cost(agent, frames):
    def seconds(work, times):
        work()
        start = time.process_time()
        for _ in range(times):
            work()
        return (time.process_time() - start) / times

    with torch.no_grad():
        one = seconds(lambda: agent(frames[:1]), 30)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    whole = seconds(lambda: eigen.circuit(agent, frames[0]).edges, 2)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6
    print(f"One circuit: {whole:.2f} s of CPU, or {whole / one:.0f} passes of one frame; peak memory +{grown:.2f} GB")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("agent", nargs="?", default="maze")
    options.add_argument("--levels", type=int, default=200)
    options.add_argument("--frames", type=int, default=600)
    args = options.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    agent = bimpala.load(args.agent)
    frames, mazes, levels = played(agent, *((2, 2, 1) if args.tiny else (args.levels, args.frames, 200)))
    print(f"{args.agent}: {len(frames)} frames of {len(set(levels))} levels; 95% intervals over levels")
    if not args.tiny:
        cost(agent, frames)
    survival(agent, frames, levels, Policy.of(agent, outputs(agent, frames.numpy())[0]))
    shares("trained", agent, frames, mazes, levels)
    untrained = agent.untrained()
    untrained.origin = agent.origin
    shares("untrained", untrained, frames, mazes, levels)
