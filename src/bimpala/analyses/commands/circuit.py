"""The command `circuit`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Shaped
from torch import nn

from bimpala import eigen, viz
from bimpala.analyses.behaviours import find_behaviour
from bimpala.analyses.frames import played_to, read_image
from bimpala.analyses.numbers import Numbers
from bimpala.analyses.old_commands import Command
from bimpala.analyses.options import Option, whole
from bimpala.analyses.results import Analysis, Figures, save
from bimpala.analyses.subject import Source, Subject
from bimpala.display import Parts, Table
from bimpala.eigen.circuits.decision import VALUE, Decision, Policy
from bimpala.eigen.circuits.interventions import KNOCKED_OUT, Interventions, Outcome
from bimpala.eigen.circuits.layers import Filter
from bimpala.eigen.circuits.regions import Region, place_in_words, regions
from bimpala.eigen.circuits.result import NODE_COLUMNS
from bimpala.envs.actions import action_groups, find_actions
from bimpala.envs.base import HELD_OUT, Environment
from bimpala.envs.behaviours import MAX_FRAMES
from bimpala.envs.maze import Maze
from bimpala.envs.play import level_range, outputs, play
from bimpala.errors import InputError, integer
from bimpala.storage.paths import PathLike, as_path

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_LEVELS, FRAMES = 1000, 64
_LISTED, _MEAN_STEPS = 10, 64
_GALLERY_LEVELS, _GALLERY_STEPS = 32, 4


@dataclass(frozen=True, kw_only=True)
class NodeRow:
    """A row of `Circuit.nodes`. In a maze, `place` says where it lies. `attribute` is the command for its history."""

    node: str
    filter: str
    site: str
    channel: int | None
    index: int | None
    eigenvalue: float | None
    row: int | None
    column: int | None
    score: float
    place: str | None
    attribute: str | None


@dataclass(frozen=True)
class EdgeRow:
    source: str
    target: str
    score: float


@dataclass(frozen=True, kw_only=True)
class Traced(Numbers):
    """A circuit. A maze has `regions` and a vector `inputs`, which sum like `pixels`; `chosen` is the node listed."""

    COMMAND = "circuit"
    PICTURES = ("circuit", "filters")

    label: str
    where: str
    frames: int
    output: float
    base: float
    residual: float
    probabilities: dict[str, float]
    nodes: list[NodeRow]
    edges: list[EdgeRow]
    all_nodes: int
    chosen: str | None
    interventions: Interventions | None
    knocked_out: Outcome | None
    regions: dict[str, Region] | None
    inputs: dict[str, float] | None
    pixels: list[Any]
    action: str
    versus: str | None
    centred: bool
    seed: int
    weights: str
    environment: str | None

    def summary(self) -> Parts:
        likeliest = max(self.probabilities, key=lambda name: self.probabilities[name])
        mean = " on average" * (self.frames > 1)
        yield (
            f"{self.where[0].upper()}{self.where[1:]}, {likeliest} has a probability of "
            f"{self.probabilities[likeliest]:.0%} and {self.label} is {self.output:+.4g}{mean}."
        )
        yield (
            f"The {'inputs' if self.inputs else 'pixels'} give {np.sum(self.pixels):+.4g} and the biases "
            f"{self.base:+.4g}, with a residual of {self.residual:.0e}."
        )
        if self.regions:
            rows = [(name, f"{r.score:+.4g}", f"{r.share:.1%}", f"{r.area:.1%}") for name, r in self.regions.items()]
            yield Table("Where it looked", ("pixels of", "add", "share of the map", "share of the frame"), rows)
        if self.inputs:
            yield Table("The inputs", ("input", "adds"), [(name, f"{x:+.4g}") for name, x in self.inputs.items()])
        yield self._strongest()
        yield from self._chosen()
        if self.interventions:
            yield self._tests(self.interventions)

    def table(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame([vars(row) for row in self.nodes], columns=[*NODE_COLUMNS, "place", "attribute"])

    def _strongest(self) -> Table:
        placed = any(row.place for row in self.nodes)
        rows = [[row.node, f"{row.score:+.4g}", *[row.place or ""] * placed] for row in self.nodes[:_LISTED]]
        title = f"The strongest of {self.all_nodes:,} nodes" + ", as layer/filter@row,column" * any(
            "@" in row[0] for row in rows
        )
        return Table(title, ["node", "carries", *["where"] * placed], rows)

    def _chosen(self) -> Parts:
        if self.chosen is None:
            return
        feeds = sorted((edge for edge in self.edges if edge.target == self.chosen), key=lambda edge: -abs(edge.score))
        rows = [(edge.source, f"{edge.score:+.4g}") for edge in feeds[:_LISTED]]
        if rest := feeds[_LISTED:]:
            rows.append((f"{len(rest)} more", f"{sum(edge.score for edge in rest):+.4g}"))
        yield Table(f"What feeds {self.chosen} (--node lists another)", ("source", "gives"), rows)
        command = next(row.attribute for row in self.nodes if row.node == self.chosen)
        if command:
            yield f"The training experience that built it: {command}"
        else:
            yield "To trace a node to the training experience that built it, give a run folder that kept a tape."

    def _tests(self, tests: Interventions) -> Table:
        outcomes = {
            "all": Outcome(self.output, 1),
            f"only the circuit's {tests.nodes}": tests.only,
            f"only {tests.nodes} random ones": tests.only_random,
            f"all but the circuit's {tests.nodes}": tests.without,
            f"all but {tests.nodes} random ones": tests.without_random,
        }
        if self.knocked_out:
            outcomes[f"all but {KNOCKED_OUT}, knocked out in turn"] = self.knocked_out
        rows = [(name, f"{each.output:+.4g}", f"{each.unchanged:.0%}") for name, each in outcomes.items()]
        return Table("The network with nodes switched off", ("nodes left on", "output", "same action"), rows)


@dataclass(frozen=True)
class _Scene:
    """The frames asked about, words for them, and the options by which `attribute` finds the same one."""

    frames: Shaped[np.ndarray, "frame ..."]
    where: str
    options: Sequence[str] = ()
    maze: Maze | None = None


def circuit(
    agent: Source,
    *,
    level: int | None = None,
    step: int | None = None,
    image: PathLike | None = None,
    action: str | int | None = None,
    versus: str | int | None = None,
    centred: bool = False,
    nodes: int | None = None,
    node: str | None = None,
    levels: int | None = None,
    behaviour: Any = None,
    frames: int = FRAMES,
    start_level: int = HELD_OUT,
    seed: int = 0,
    at: int | None = None,
    game: str | None = None,
    mode: str | None = None,
    env: Environment | None = None,
    into: nn.Module | None = None,
    out: PathLike | None = None,
) -> Analysis[Traced]:
    """Show what in a frame made the agent decide as it did, and through which filters; and test that.

    With `levels` or `behaviour`, it gives the mean circuit over many frames. The `result` is an `eigen.Circuit`.
    """
    ways = {"--level and --step": level if step is None else step, "--image": image}
    ways |= {"--levels": levels, "--behaviour": behaviour}
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"give either {given[0]}, or {given[1]}")
    frames = integer("frames", frames, 1, MAX_FRAMES)
    seed = integer("seed", seed, 0, 2**63)
    subject = Subject.open(agent, into=into, game=game, env=env, at=at, mode=mode)
    if behaviour is not None:
        name, tendency = find_behaviour(behaviour, subject.env, start_level=start_level, frames=frames)
        chosen = _some(tendency.frames, frames, seed)
        scene = _Scene(chosen, f"over {len(chosen):,} frames of the behaviour {name}")
    elif levels is not None:
        scene, action = _episodes(subject, level_range(start_level, levels, MAX_LEVELS), action, frames, seed)
    elif image is not None:
        scene = _Scene(read_image(as_path(image))[None], f"in {Path(image).name}", ["--image", str(image)])
    else:
        scene = _moment(subject, start_level if level is None else level, step or 0, seed)

    question: dict = {"action": action, "versus": versus, "centred": centred, "nodes": nodes, "seed": seed}
    single = behaviour is None and levels is None
    if single:
        found = eigen.circuit(subject.agent, scene.frames[0], **question)
    else:
        found = eigen.mean_circuit(subject.agent, scene.frames, **question)
    inner = [each for each in found.kept if each.site in found.tracer.inner_sites]
    listed = found.node(node) if node is not None else next(iter(inner), None)
    figures: Figures = {"circuit": lambda: viz.plot_circuit(found, maze=scene.maze)}
    if found.is_picture and subject.has_env and found.kept:
        figures = {**figures, "filters": lambda: viz.plot_circuit_filters(found, _gallery(subject, start_level, seed))}
    folder = subject.folder(out, "circuit", found.decision.label, scene.where, seed and f"seed {seed}")
    saved = subject.reserve(Traced, folder, pictures=figures, inputs=[image])
    can_knock_out = single and sum(found.counts[site] for site in found.tracer.inner_sites) > 2 * KNOCKED_OUT
    numbers = Traced(
        label=found.decision.label,
        where=scene.where,
        frames=len(scene.frames),
        output=found.output,
        base=found.base,
        residual=found.residual,
        probabilities=found.policy.mean,
        nodes=_node_rows(found, subject, scene),
        edges=[EdgeRow(**row) for row in found.edge_rows()],
        all_nodes=sum(found.counts.values()),
        chosen=listed.name if listed else None,
        interventions=found.interventions,
        knocked_out=found.knock_out() if can_knock_out else None,
        regions=regions(found.pixels, scene.maze, found.geometry) if scene.maze else None,
        inputs=None if found.is_picture else found.inputs(_LISTED),
        pixels=found.pixels.tolist(),
        action=found.decision.action,
        versus=found.decision.versus,
        centred=found.decision.centred,
        seed=seed,
        weights=subject.weights,
        environment=subject.task,
    )
    return save(numbers, saved, found, figures)


def attribute_options(node: Filter, decision: Decision) -> list[str]:
    """The options of `attribute` that trace a node's filter. A channel, which has no eigenvalue, also needs a frame."""
    words = ["--replay", "--site", node.site]
    if node.channel is not None:
        words += ["--channel", str(node.channel)]
    else:
        words += ["--action", decision.action, *["--centred"] * decision.centred]
        words += [] if decision.versus is None else ["--versus", decision.versus]
    return words if node.index is None else [*words, "--eigenvalue", str(node.index)]


def _node_rows(found: eigen.Circuit, subject: Subject, scene: _Scene) -> list[NodeRow]:
    taped = subject.run is not None and subject.run.tape().is_dir()
    rows = []
    for node, row in zip(found.kept, found.node_rows(), strict=True):
        words = ["bimpala", "attribute", subject.name, *subject.flags, *attribute_options(node.filter, found.decision)]
        words += scene.options if node.filter.index is None else []
        place = place_in_words(found.centre(node.site, node.place), scene.maze) if scene.maze and node.place else None
        rows.append(NodeRow(**row, place=place, attribute=shlex.join(words) if taped else None))
    return rows


def _moment(subject: Subject, level: int, step: int, seed: int) -> _Scene:
    (episode,) = played_to(subject.agent, [level], step, seed, subject.env)
    assert episode.frames is not None
    game = subject.env.make_level(level)
    for action in episode.actions[:step].tolist():
        game.step(action)
    maze = Maze.of(game) if getattr(subject.env, "game", None) == "maze" else None
    options = ["--level", str(level), "--step", str(step), "--seed", str(seed)]
    return _Scene(episode.frames[step, None], f"at level {level}, step {step}", options, maze)


def _episodes(subject: Subject, levels: range, action: str | int | None, most: int, seed: int) -> tuple[_Scene, str]:
    """Frames of play on which an action is the likeliest, and that action. For the value, any frames."""
    episodes = play(subject.agent, levels, max_steps=_MEAN_STEPS, seed=seed, env=subject.env)
    played = [episode.frames for episode in episodes if episode.frames is not None]
    frames = np.stack(list({frame.tobytes(): frame for own in played for frame in own}.values()))
    logits = outputs(subject.agent, frames)[0]
    policy = Policy.of(subject.agent, logits)
    name = policy.names[int(policy.choices.mode().values)] if action is None else str(action).strip()
    where = f"of {len(levels):,} levels from {levels.start:,}"
    if name.lower() != VALUE:
        row = find_actions(name, logits.shape[1], subject.agent.origin)[0]
        groups = action_groups(logits.shape[1], subject.agent.origin)
        group = next(group for group, rows in groups.items() if row in rows)
        frames = frames[policy.choices.numpy() == policy.names.index(group)]
        if not len(frames):
            raise InputError(f"{group} is the likeliest action on no frame {where}: give more --levels")
        where += f" on which {group} is likeliest"
    frames = _some(frames, most, seed)
    return _Scene(frames, f"over {len(frames):,} frames {where}"), name


def _some(frames: Shaped[np.ndarray, "frame ..."], most: int, seed: int) -> Shaped[np.ndarray, "some ..."]:
    return frames[np.sort(np.random.default_rng(seed).permutation(len(frames))[:most])]


def _gallery(subject: Subject, start_level: int, seed: int) -> Shaped[np.ndarray, "level ..."]:
    levels = level_range(start_level, _GALLERY_LEVELS, MAX_LEVELS)
    episodes = play(subject.agent, levels, max_steps=_GALLERY_STEPS, seed=seed, env=subject.env)
    return np.stack([episode.frames[len(episode.frames) // 2] for episode in episodes if episode.frames is not None])


COMMAND = Command(
    circuit,
    Traced,
    {
        "--level": Option("the level to look at (default: --start_level)", whole),
        "--image": Option("a saved frame, in place of --level and --step", metavar="FILE"),
        "--action": Option("left, right, up, down, stay, another name or number, or value (default: the likeliest)"),
        "--centred": Option("subtract the mean logit, on which no policy depends", const=True),
        "--nodes": Option("how many to keep before the last layer (default: 50, and 20 in a mean circuit)", whole),
        "--node": Option("list what feeds this node (default: the strongest before the last layer)", metavar="NAME"),
        "--levels": Option("play this many levels, and give the mean circuit where the action is likeliest", whole),
        "--behaviour": Option("give the mean circuit on its frames: corner, package.Class or package.function"),
        "--frames": Option("the most frames in a mean circuit", whole),
    },
)
