"""The data that the page's episode viewer reads."""

import base64
import io
import shlex
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from bimpala.dual import Attribution
from bimpala.envs.base import Frame
from bimpala.geometry import geometry_of
from bimpala.report.contents import Contents
from bimpala.report.findings import ending
from bimpala.viz.attribution import action_name
from bimpala.viz.observations import picture

_MOST_NUMBERS = 16


def viewer_data(contents: Contents) -> dict[str, Any]:
    """What the page's script reads. Numbers keep their precision; only the maps, which are colours, are rounded."""
    walk, geometry = contents.walk, geometry_of(contents.agent)
    decisions: list[dict[str, Any]] = [{"view": view, "action": action} for view, action in walk.decisions]
    for decision, carriers in zip(decisions, walk.carriers, strict=False):
        decision["carriers"] = vars(carriers) | {"maps": _maps(carriers.maps, float(carriers.maps.abs().max()))}
    for decision, answer in zip(decisions, contents.attributions, strict=False):
        decision["training"] = _training(answer)
    samples = {sample.id: sample for answer in contents.attributions for sample in answer.supporting + answer.opposing}
    limits = {site: filters.activations.abs().amax(dim=(0, 2, 3)) for site, filters in walk.filters.items()}
    sides = {*geometry.sides, *(filters.activations.shape[-1] for filters in walk.filters.values())}
    return {
        "source": shlex.join([contents.source, *contents.flags]),
        "seed": str(contents.seed),  # JavaScript would round a large one
        "replay": contents.replay,
        "centres": {side: geometry.centres(side) for side in sides},
        "margin": geometry.margin,
        "placed": hasattr(contents.agent, "fc_input_shape"),
        "inputs": getattr(contents.agent, "input_names", None),
        "actions": [{"name": name, "rows": rows} for name, rows in walk.actions.items()],
        "episodes": [
            {"level": int(e.level), "steps": steps, "rows": e.actions.tolist(), "rewards": e.rewards.tolist()}
            | {"ending": ending(e, contents.max_steps), "total": float(e.rewards.sum())}
            | {"landmarks": marks, "end": None if end is None else _frame(end)}
            for e, steps, marks, end in zip(walk.episodes, walk.steps, walk.landmarks, walk.ends, strict=True)
        ],
        "views": [
            {"frame": _frame(frame), "numbers": _numbers(frame), "probabilities": probabilities, "value": value}
            for frame, probabilities, value in zip(
                walk.views, walk.probabilities.tolist(), walk.values.tolist(), strict=True
            )
        ],
        "decisions": decisions,
        "filters": {
            site: {
                "values": filters.values.tolist(),
                "limits": limits[site].tolist(),
                "maps": [_maps(maps, limits[site][:, None, None]) for maps in filters.activations],
            }
            for site, filters in walk.filters.items()
        },
        "samples": {
            sample.id: {
                "frame": "" if sample.frame is None else _frame(sample.frame),
                "action": "" if sample.action is None else action_name(contents.attributions[0], sample.action),
                **{name: getattr(sample, name) for name in ("level", "step", "advantage")},
            }
            for sample in samples.values()
        },
    }


def _training(answer: Attribution) -> dict[str, Any]:
    numbers = {name: getattr(answer, name) for name in ("output", "base", "attributed", "residual", "shown")}
    lists = {name: [(s.id, s.score) for s in getattr(answer, name)] for name in ("supporting", "opposing")}
    return numbers | lists


def _maps(maps: Float[Tensor, "term side side"], limit: Tensor | float) -> list[str]:
    levels = (127 * maps / limit).nan_to_num().round().to(torch.int8)
    return [base64.b64encode(level.numpy().tobytes()).decode() for level in levels]


def data_uri(content: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def _frame(frame: Frame) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture(frame)).save(buffer, "PNG")
    return data_uri(buffer.getvalue())


def _numbers(frame: Frame) -> list[float] | None:
    return frame.tolist() if frame.ndim == 1 and len(frame) <= _MOST_NUMBERS else None
