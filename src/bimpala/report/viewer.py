"""The data that the page's episode viewer reads."""

import base64
import io
import shlex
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
from bimpala.report.contents import Contents
from bimpala.report.walkthrough import Walkthrough
from bimpala.storage.plain import plain
from bimpala.viz.attribution import action_name
from bimpala.viz.observations import picture
from bimpala.viz.pixel_maps import BLUE, RED, strengths

_MOST_NUMBERS = 16
_SHADES = 7


def viewer_data(contents: Contents) -> dict[str, Any]:
    """What the page's script reads. Numbers keep their precision; only the maps, which are colours, are rounded."""
    subject = contents.subject
    walk = contents.walk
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
        "margin": geometry_of(subject.agent).margin,
        "pictures": all(found.is_picture for found in walk.circuits),
        "taped": subject.run is not None and subject.run.tape().is_dir(),
        "inputs": getattr(subject.agent, "input_names", None),
        "actions": [{"name": name, "rows": rows} for name, rows in walk.actions.items()],
        "episodes": _episodes(walk),
        "views": _views(walk),
        "opening": next((i for i, steps in enumerate(walk.steps) if len(steps) > 1), 0),
        "decisions": decisions,
        "samples": {number: _sample(sample, contents.attributions[0]) for number, sample in samples.items()},
    }


def _episodes(walk: Walkthrough) -> list[dict[str, Any]]:
    return [
        {
            "level": int(episode.level),
            "steps": steps,
            "rows": episode.actions.tolist(),
            "rewards": episode.rewards.tolist(),
            "total": float(episode.rewards.sum()),
            "landmarks": marks,
            "end": None if end is None else _frame(end),
        }
        for episode, steps, marks, end in zip(walk.episodes, walk.steps, walk.landmarks, walk.ends, strict=True)
    ]


def _views(walk: Walkthrough) -> list[dict[str, Any]]:
    columns = zip(walk.views, walk.shown, walk.probabilities.tolist(), plain(walk.values), strict=True)
    return [
        {"frame": _frame(shown), "numbers": _numbers(frame), "probabilities": probabilities, "value": value}
        for frame, shown, probabilities, value in columns
    ]


def _sample(sample: Sample, answer: Attribution) -> dict[str, Any]:
    return {
        "frame": "" if sample.shown is None else _frame(sample.shown),
        "action": "" if sample.action is None else action_name(answer, sample.action),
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
            "layer": node.filter.layer,
            "short": f"{node.filter.kind} {node.filter.number}",
            "score": node.score,
            "eigenvalue": node.filter.eigenvalue,
            "box": node.place and [*found.centre(node.site, node.place), found.spacing(node.site)],
            "attribute": shlex.join(attribute_options(node.filter, found.decision)),
            **_reading(found, node.name, maps[node.name]),
        }
        for node in sorted(found.kept, key=lambda node: depths.index(node.site))
    ]
    output = {"name": OUTPUT, "layer": OUTPUT, "short": "logit", "score": found.output}
    return {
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


def _frame(frame: Frame) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture(frame)).save(buffer, "PNG")
    return data_uri(buffer.getvalue())


def _numbers(frame: Frame) -> list[float] | None:
    return frame.tolist() if frame.ndim == 1 and len(frame) <= _MOST_NUMBERS else None
