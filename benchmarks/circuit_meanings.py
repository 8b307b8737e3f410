"""Does an eigenfilter mean something? Search one set of mazes, and test the best three on edited copies of others.

python benchmarks/circuit_meanings.py [AGENT] [--figure FILE.png]

A filter's reading is the size of its largest node within two cells of the mouse. The search ranks every filter by the
AUC of that reading for each of eight facts. The test makes the fact false by one edit, and changes nothing else.
"""

from dataclasses import dataclass

import numpy as np
import torch
from measure import parser
from scipy.stats import rankdata

import bimpala
from bimpala import envs
from bimpala.eigen.circuits.finding import make_tracer
from bimpala.eigen.circuits.interventions import run_masked
from bimpala.envs.base import HELD_OUT
from bimpala.envs.maze import render
from bimpala.results import intervals
from bimpala.viz.eigenfilters import show_map
from bimpala.viz.style import grid, mark, show_frame

STEPS = {"left": (-1, 0), "down": (0, -1), "up": (0, 1), "right": (1, 0)}
REACH, NEAR, BEST = 2, 3, 3  # in cells: of a reading, and of a cheese that counts as near


@dataclass(frozen=True)
class OpenWay:
    move: str

    def __str__(self):
        return f"open way {self.move}"

    def cell(self, maze):
        return tuple(np.add(maze.mouse, STEPS[self.move]).tolist())

    def holds(self, maze):
        return self.cell(maze) in maze.floor

    def undone(self, maze):
        return None if self.cell(maze) == maze.cheese else maze.with_walls(self.cell(maze))


@dataclass(frozen=True)
class CheeseNear:
    move: str

    def __str__(self):
        return f"cheese nearby, {self.move}"

    def holds(self, maze):
        offset = np.subtract(maze.cheese, maze.mouse)
        return np.abs(offset).max() == offset @ STEPS[self.move] <= NEAR

    def undone(self, maze):
        """The cheese goes as far to the other side, so that a filter for any near cheese fails."""
        cell = tuple((2 * np.array(maze.mouse) - maze.cheese).tolist())
        return maze.with_cheese(cell) if cell in maze.floor else None


FACTS = [kind(move) for kind in (OpenWay, CheeseNear) for move in STEPS]


def scenes(env, start):
    """A maze of each level, with the mouse anywhere, and the cheese near it half of the time."""
    for level in range(start, start + 100_000):
        maze, random = env.maze(level), np.random.default_rng(level)
        maze = maze.with_mouse(maze.free[random.integers(len(maze.free))])
        near = [cell for cell in maze.free if 0 < np.abs(np.subtract(cell, maze.mouse)).max() <= NEAR]
        yield maze.with_cheese(near[random.integers(len(near))]) if level % 2 else maze


@torch.no_grad()
def readings(tracer, mazes):
    """[maze, filter], and each filter's site and slot."""
    frames, rows = torch.from_numpy(render(mazes)), []
    for batch in tracer.batches(torch.arange(len(mazes)), "reading"):
        nodes = tracer.run(frames[batch]).nodes
        mice = torch.tensor([mazes[i].landmarks["mouse"] for i in batch])
        own = []
        for site in tracer.inner_sites:
            first, step = tracer.geometry.centres(nodes[site].shape[-1])
            distances = (first + step * torch.arange(nodes[site].shape[-1]) - mice[..., None]).abs()
            columns, lines = (distances <= REACH * 64 / mazes[0].size).unbind(1)
            near = lines[:, :, None] & columns[:, None, :]
            own.append((nodes[site].abs() * near[:, None, None]).amax(dim=(3, 4)).flatten(1))
        rows.append(torch.cat(own, dim=1))
    slots = [(site, slot) for site in tracer.inner_sites for slot in np.ndindex(tracer.shapes[site][:2])]
    return torch.cat(rows).numpy(), slots


def auc(values, labels):
    return (rankdata(values, axis=0)[labels].mean(axis=0) - (labels.sum() + 1) / 2) / max((~labels).sum(), 1)


def search(tracer, mazes):
    """For each fact that occurs: the best AUC, and its filter's column, site and slot."""
    values, slots = readings(tracer, mazes)
    labels = {fact: np.array([fact.holds(maze) for maze in mazes]) for fact in FACTS}
    areas = {fact: auc(values, own) for fact, own in labels.items() if own.any()}
    return {fact: (own.max(), own.argmax(), *slots[own.argmax()]) for fact, own in areas.items()}


def pairs(env, fact, count):
    found = []
    for maze in scenes(env, HELD_OUT):
        if fact.holds(maze) and (edited := fact.undone(maze)):
            found += [maze, edited]
        if len(found) == 2 * count:
            return found


def test(tracer, mazes, column, site, slot):
    """How the edit changes the reading; and the move's centred logit, with the filter on and off."""
    values = readings(tracer, mazes)[0][:, column]
    words = f"the edit lowers it in {intervals.share(values[::2] > values[1::2]):.2f} of pairs"
    words += f", from a median of {np.median(values[::2]):.3g} to {np.median(values[1::2]):.3g}"
    off = torch.ones(1, *tracer.shapes[site], dtype=torch.bool)
    off[0, slot[0], slot[1]] = False
    falls = []
    for kept in ({}, {site: off}):
        batches = tracer.batches(torch.from_numpy(render(mazes)), "testing")
        logits = torch.cat([run_masked(tracer, batch, kept)[0] for batch in batches]).numpy()
        falls.append(logits[::2] - logits[1::2])
    lost = intervals.mean(falls[0] - falls[1])
    return f"{words}; it lowers the logit by {falls[0].mean():.2f}, and by {lost:.2f} less with the filter off"


@torch.no_grad()
def draw(axes, tracer, title, mazes, site, slot):
    """The first pairs, each maze beside the filter's map."""
    frames = render(mazes[: len(axes) // 2])
    maps = tracer.run(torch.from_numpy(frames)).nodes[site][:, slot[0], slot[1]].abs()
    for i, (plain, mapped) in enumerate(axes.reshape(-1, 2)):
        show_frame(plain, frames[i], "edited" if i % 2 else "true", tracer.geometry)
        show_map(mapped, maps[i], float(maps.max()), tracer.geometry)
        mapped.imshow(frames[i].mean(axis=2), cmap="gray", alpha=0.2, interpolation="nearest")
        mapped.set_title("the filter", fontsize=9)
        mapped.set_axis_off()
        x, y = mazes[i].landmarks["mouse"]
        for axis in (plain, mapped):
            mark(axis, mazes[i].landmarks)
            axis.set(xlim=(x - 15, x + 15), ylim=(y + 15, y - 15))
    axes[0].text(-0.1, 0.5, title, transform=axes[0].transAxes, ha="right", va="center")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("agent", nargs="?", default="maze")
    options.add_argument("--figure")
    args = options.parse_args()
    torch.manual_seed(0)
    searched, tested = (4, 2) if args.tiny else (300, 50)
    agent = bimpala.load(args.agent)
    env = envs.ProcGen.of(agent)
    mazes = [maze for maze, _ in zip(scenes(env, 2 * HELD_OUT), range(searched), strict=False)]
    example = torch.from_numpy(render(mazes[:1]))
    best = search(make_tracer(agent, example, None, dtype=torch.float32), mazes)
    chance = search(make_tracer(agent.untrained(), example, None, dtype=torch.float32), mazes)
    for fact in best:
        print(f"{fact}: best AUC {best[fact][0]:.2f}; in an untrained agent {chance[fact][0]:.2f}")
    figure, axes = grid(BEST, 8, (1.5, 1.5))
    for row, fact in zip(axes, sorted(best, key=lambda fact: -best[fact][0]), strict=False):
        _, column, site, slot = best[fact]
        tracer = make_tracer(agent, example, fact.move, centred=True, dtype=torch.float32)
        name, edited = tracer.layers[site].filter(*slot).name, pairs(env, fact, tested)
        print(f"{name}, {fact}: {test(tracer, edited, column, site, slot)}")
        draw(row, tracer, f"{name}\n“{fact}”", edited, site, slot)
    if args.figure:
        figure.savefig(args.figure, dpi=100)
