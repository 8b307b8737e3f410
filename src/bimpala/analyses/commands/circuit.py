"""The command `circuit`."""

import shlex
from dataclasses import replace
from typing import Any

import torch

from bimpala.analyses.analysis import Analysis
from bimpala.analyses.scenes import EarlyFrames, Scene
from bimpala.analyses.subject import Source, Subject
from bimpala.eigen import Circuit
from bimpala.eigen.circuits.decision import Decision
from bimpala.eigen.circuits.finding import find, make_tracer
from bimpala.eigen.circuits.graph import Node
from bimpala.eigen.circuits.interventions import KNOCKED_OUT
from bimpala.eigen.circuits.layers import Filter
from bimpala.envs.behaviours import MAX_FRAMES
from bimpala.errors import InputError, integer
from bimpala.storage.paths import PathLike
from bimpala.storage.tensors import fingerprint

MAX_LEVELS = 1000
_USUAL_FRAMES = 64
_GALLERY_LEVELS = 32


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
    frames: int | None = None,
    start_level: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    **options: Any,
) -> Analysis[Circuit]:
    """Show what in a frame made the agent decide as it did, and through which filters; and test that.

    Args:
        agent: A bundled name such as maze, a run folder, a checkpoint, an agent file or a state dict.
        level: The level to look at. By default, the first held-out one.
        step: The step of that level. By default, 0.
        image: A saved frame, in place of --level and --step.
        action: The logit to explain: left, right, up, down, stay, another name or number, or value. By default,
            that of the likeliest action.
        versus: Subtract the logit of this action.
        centred: Subtract the mean logit, on which no policy depends.
        nodes: How many nodes to keep before the last layer. By default 50, and 20 in a mean circuit.
        node: List what feeds this node. By default, the strongest before the last layer.
        levels: Play this many held-out levels, and give the mean circuit of frames where the action is likeliest.
        behaviour: Give the mean circuit of its frames: corner, or your own package.Class or package.function.
        frames: The most frames in a mean circuit. By default, 64.
        start_level: Take the levels from this one on, whether or not they are held out.
        max_steps: The steps that each of --levels is allowed. By default, as in the run's own tests, or else the
            task's timeout.
        seed: For the actions, the choice of frames, and the random nodes of the test.
        out: A folder for the result. By default, a new one under analyses/.
        options: How to load the agent: `at`, `game`, `mode`, `env`, `into` and `device`, as for `Subject.open`.
            The device plays the levels. The sums are always computed on the CPU.
    """
    _refuse_both(level=level, image=image, levels=levels, behaviour=behaviour)
    _refuse_both(step=step, image=image, levels=levels, behaviour=behaviour)
    _refuse_both(level=level, image=image, start_level=start_level)
    single = behaviour is None and levels is None
    if single and frames is not None:
        raise InputError("--frames goes only with --levels or --behaviour")
    if levels is None and max_steps is not None:
        raise InputError("--max_steps goes only with --levels")
    most = _USUAL_FRAMES if frames is None else integer("frames", frames, 1, MAX_FRAMES)
    seed = integer("seed", seed, 0, 2**63)
    subject = Subject.open(agent, **options)
    if behaviour is not None:
        scene = Scene.of_behaviour(subject, behaviour, start_level, most, seed)
    elif levels is not None:
        chosen = subject.choose_levels(integer("levels", levels, 1, MAX_LEVELS), start_level)
        scene = Scene.of_action(subject, action, chosen, subject.step_limit(max_steps), most, seed)
    elif image is not None:
        scene = Scene.in_image(image)
    else:
        level = subject.choose_levels(1, start_level).levels[0] if level is None else level
        scene = Scene.at(subject, level, step or 0, seed)

    seen = torch.tensor(scene.frames)
    tracer = make_tracer(subject.agent, seen, scene.action or action, versus, centred)
    decision = tracer.decision
    settings = scene.settings | {"action": decision.action, "versus": decision.versus, "centred": decision.centred}
    settings |= {"frames_fingerprint": fingerprint({"frames": seen}), "most_nodes": nodes, "node": node, "seed": seed}
    destination = subject.destination(["circuit", decision.label, scene.where], settings, out)

    found = _described(find(tracer, seen, places=single, nodes=nodes, seed=seed), subject, scene, node)
    if single and sum(found.counts[site] for site in tracer.inner_sites) > 2 * KNOCKED_OUT:
        found = replace(found, knocked_out=found.knock_out())
    if found.is_picture and found.kept and subject.has_env:
        early = EarlyFrames.of(subject, _GALLERY_LEVELS, start_level, seed)
        found = replace(found, gallery=None if early.no_game else early.frames)
    return destination.save(found)


def attribute_options(node: Filter, decision: Decision) -> list[str]:
    """The options of `attribute` that trace a node's filter. A channel, which has no eigenvalue, also needs a frame."""
    words = ["--replay", "--site", node.site]
    if node.channel is not None:
        words += ["--channel", str(node.channel)]
    else:
        words += ["--action", decision.action]
        if decision.centred:
            words.append("--centred")
        if decision.versus is not None:
            words += ["--versus", decision.versus]
    return words if node.index is None else [*words, "--eigenvalue", str(node.index)]


def _refuse_both(**rivals: object) -> None:
    given = [name for name, value in rivals.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"give either --{given[0]} or --{given[1]}")


def _described(found: Circuit, subject: Subject, scene: Scene, listed: str | None) -> Circuit:
    """With words for its frames and places, the node to list, and for each node the command that attributes it."""
    inner = (node.name for node in found.kept if node.site in found.tracer.inner_sites)
    found = replace(found, where=scene.where, chosen=next(inner, None) if listed is None else found.node(listed).name)
    if scene.maze:
        found = found.in_maze(scene.maze)
    if subject.run is None or not subject.run.tape().is_dir():
        return found

    def with_command(node: Node) -> Node:
        words = ["bimpala", "attribute", subject.name, *subject.flags, *attribute_options(node.filter, found.decision)]
        if node.filter.index is None:
            words += scene.flags
        return replace(node, attribute=shlex.join(words))

    return replace(found, kept=[with_command(node) for node in found.kept])
