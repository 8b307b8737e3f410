"""The data that the page's episode viewer reads."""

import base64
import io
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from bimpala.analyses.commands.circuit import attribute_options
from bimpala.display.progress import progress
from bimpala.dual import Attribution, Sample
from bimpala.eigen import Circuit
from bimpala.eigen.circuits.graph import OUTPUT
from bimpala.envs.base import Frame
from bimpala.envs.geometry import geometry_of
from bimpala.envs.names import input_names
from bimpala.report.contents import Contents
from bimpala.report.walkthrough import Walkthrough
from bimpala.storage.plain import plain
from bimpala.viz.observations import named_numbers, picture
from bimpala.viz.pixel_maps import BLUE, RED, strengths

_MOST_NUMBERS = 16
_SHADES = 7
_BEYOND_THE_CROP = 3  # pixels that are shown, since a crop may pass through the outermost cells of a maze


def viewer_data(contents: Contents) -> dict[str, Any]:
    """What the page's script reads. Numbers keep their precision; only the maps, which are colours, are rounded."""
    subject = contents.subject
    walk = contents.walk
    margin = geometry_of(subject.agent).margin
    inputs = input_names(subject.agent) or input_names(subject.env)
    decisions: list[dict[str, Any]] = [{"view": view, "action": action} for view, action in walk.decisions]
    for decision, found in zip(decisions, progress(walk.circuits, "pixel maps", unit="decision"), strict=False):
        decision["circuit"] = _circuit(found)
    for decision, answer in zip(decisions, contents.attributions, strict=False):
        decision["training"] = _training(answer)
    samples = {sample.id: sample for answer in contents.attributions for sample in answer.supporting + answer.opposing}
    return {
        "source": shlex.join([subject.name, *subject.flags]),
        "seed": str(contents.request.seed),  # JavaScript would round a large one
        "replay": {True: " --replay", False: " --no_replay", None: ""}[contents.request.replay],
        "margin": margin,
        "shownMargin": max(margin - _BEYOND_THE_CROP, 0),
        "cell": next((64 / view.maze.size for view in walk.views if view.maze), None),
        "pictures": all(found.is_picture for found in walk.circuits),
        "taped": subject.run is not None and subject.run.tape().is_dir(),
        "actions": [
            {"name": name, "typed": shlex.quote(name), "count": len(rows)} for name, rows in walk.actions.items()
        ],
        "episodes": _episodes(walk),
        "views": _views(walk, inputs),
        "opening": next((i for i, steps in enumerate(walk.steps) if len(steps) > 1), 0),
        "decisions": decisions,
        "samples": {number: _sample(sample, walk, inputs) for number, sample in samples.items()},
    }


def _episodes(walk: Walkthrough) -> list[dict[str, Any]]:
    return [
        {
            "level": int(episode.level),
            "steps": [
                {"time": step, "decision": decision, "reward": float(episode.rewards[step])}
                for step, decision in steps.items()
            ],
            "total": float(episode.rewards.sum()),
            "end": _picture(end),
        }
        for episode, steps, end in zip(walk.episodes, walk.steps, walk.ends, strict=True)
    ]


def _views(walk: Walkthrough, inputs: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "frame": _picture(view.shown),
            "numbers": named_numbers(view.frame, inputs),
            "landmarks": view.maze.landmarks if view.maze else {},
            "probabilities": probabilities,
            "value": value,
        }
        for view, probabilities, value in zip(walk.views, walk.probabilities.tolist(), plain(walk.values), strict=True)
    ]


def _sample(sample: Sample, walk: Walkthrough, inputs: Sequence[str]) -> dict[str, Any]:
    return {
        "frame": _picture(sample.shown),
        "numbers": [] if sample.frame is None else named_numbers(sample.frame, inputs),
        "action": next((name for name, rows in walk.actions.items() if sample.action in rows), None),
        "level": sample.level,
        "step": sample.step,
        "advantage": sample.advantage,
    }


def _training(answer: Attribution) -> dict[str, Any]:
    numbers = {name: getattr(answer, name) for name in ("output", "base", "attributed", "residual", "shown")}
    lists = {name: [(s.id, s.score) for s in getattr(answer, name)] for name in ("supporting", "opposing")}
    return numbers | lists


def _circuit(found: Circuit) -> dict[str, Any]:
    """The nodes by depth, and then the output, which is shown like one of them."""
    maps = found.pixels_of([node.name for node in found.kept])
    depths = list(found.counts)
    nodes = [
        {
            "name": node.name,
            "where": node.place_in_words,
            "score": node.score,
            "eigenvalue": node.filter.eigenvalue,
            "box": node.place and [*found.centre(node.site, node.place), found.spacing(node.site)],
            "attribute": shlex.join(attribute_options(node.filter, found.decision)),
            **_reading(found, node.name, maps[node.name]),
        }
        for node in sorted(found.kept, key=lambda node: depths.index(node.site))
    ]
    output = {"name": OUTPUT, "score": found.output}
    if found.regions:
        sources = {name: region.score for name, region in found.regions.items()}
    else:
        sources = {"pixels": float(found.pixels.sum())} if found.is_picture else found.inputs(_MOST_NUMBERS)
    return {
        "sources": [*sources.items(), ("biases", found.base)],
        "nodes": [*nodes, output | _reading(found, OUTPUT, found.pixels)],
        "others": sum(found.counts.values()) - len(nodes),
        "pixels": float(found.pixels.sum()),
        "base": found.base,
    }


def _reading(found: Circuit, name: str, pixels: Tensor) -> dict[str, Any]:
    """What feeds a node, and where it looks."""
    feeds = [(source, float(f"{flow:.5g}")) for source, flow in found.inflow(name).items()]
    if found.is_picture:
        return {"feeds": feeds, "map": _map(pixels.numpy())}
    return {"feeds": feeds, "inputs": list(found.inputs(_MOST_NUMBERS, pixels.numpy()).items())}


def _map(pixels: Float[np.ndarray, "64 64"]) -> str:
    """Red and blue of several opacities, to lay over a frame. So few colours make a small file."""
    image = Image.fromarray((strengths(pixels) * _SHADES + _SHADES).round().astype(np.uint8))
    shades = range(-_SHADES, _SHADES + 1)
    colours = [(*(RED if shade > 0 else BLUE), 255 * abs(shade) // _SHADES) for shade in shades]
    image.putpalette(bytes(part for colour in colours for part in colour), "RGBA")
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return data_uri(buffer.getvalue())


def data_uri(content: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def _picture(frame: Frame | None) -> str | None:
    """None for a short vector, whose numbers the page lists."""
    if frame is None or named_numbers(frame):
        return None
    buffer = io.BytesIO()
    Image.fromarray(picture(frame)).save(buffer, "PNG")
    return data_uri(buffer.getvalue())
