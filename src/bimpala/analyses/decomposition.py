"""The command `decompose`."""

from typing import Any

import numpy as np
import torch
from jaxtyping import UInt8
from matplotlib.figure import Figure
from torch import nn

from bimpala import eigen
from bimpala.analyses.frames import played_frames
from bimpala.analyses.results import FORMAT, Analysis, save
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.eigen.layers import find_gate
from bimpala.eigen.spectrum import effective_rank, eigenvalues
from bimpala.envs.base import HELD_OUT, Environment
from bimpala.envs.maze import landmarks_along
from bimpala.envs.play import level_range, play
from bimpala.errors import InputError, RunError, integer
from bimpala.files import write_tensors
from bimpala.geometry import Landmarks, geometry_of
from bimpala.nn import Agent
from bimpala.paths import PathLike, as_path
from bimpala.viz.connections import plot_connections
from bimpala.viz.eigenfilters import (
    MAX_PANELS,
    plot_activations,
    plot_filters,
    plot_inputs,
    plot_responses,
    plot_spectra,
    plot_top_frames,
)

MAX_LEVELS = 10_000
_EARLY_STEPS, _RANDOM_DIRECTIONS, _CROPS = 16, 16, 3


def decompose(
    agent: Source,
    *,
    site: str = "fc",
    action: str | int | None = None,
    channel: int | None = None,
    direction: PathLike | None = None,
    centred: bool = False,
    top: int = 4,
    levels: int = 64,
    start_level: int = HELD_OUT,
    level: int | None = None,
    step: int = 0,
    seed: int = 0,
    game: str | None = None,
    env: Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis:
    """Write a bilinear layer's output along one direction as a sum of squared eigenfilters, and draw them.

    Give one of `action` (which may be "value"), `channel` and `direction`. The `result` is an `eigen.Spectrum`.
    """
    top, seed = integer("top", top, 1, MAX_PANELS), integer("seed", seed, 0, 2**63)
    chosen, level = level_range(start_level, levels, MAX_LEVELS), start_level if level is None else level
    subject = Subject.open(agent, device, into, game, env)
    model, site = subject.agent, find_gate(subject.agent, site)[0]
    name, given = _named(action, channel, direction, centred)
    vector = eigen.as_direction(model, site, given, centred=centred)
    if vector.ndim != 1:
        raise InputError(f"{given} holds {len(vector)} directions; give one, or call eigen.decompose in Python")
    if not vector.any():
        raise InputError(f"the direction ({name}) is zero, so it has no eigenfilters")
    spectrum, random = eigen.decompose(model, site, vector), np.random.default_rng(seed)

    others = torch.from_numpy(random.normal(size=(_RANDOM_DIRECTIONS, len(vector))))
    others *= vector.norm() / others.norm(dim=1, keepdim=True)
    spectra = {name: spectrum, "a random direction, as long": eigen.decompose(model, site, others[0])}
    if channel is None:
        largest = int(vector.abs().argmax())
        spectra[f"channel {largest}, its largest"] = eigen.decompose(model, site, largest)
    shape = getattr(model, "fc_input_shape", None) if site == "fc" else None
    drawn: dict = {"count": top, "input_shape": shape}
    figures = {"spectra": lambda: plot_spectra(spectra), "filters": lambda: plot_filters(spectrum, **drawn)}
    if names := getattr(model, "input_names", None):
        figures["filters"] = lambda: plot_inputs(spectrum, names, model.scale, count=top)

    frames, no_game, splits = *_frames(subject, chosen, seed, random), []
    if not no_game:
        (frame,) = played_frames(model, [level], [step], seed, subject.env)
        x = eigen.layer_input(model, site, frame[None])[0]
        figures["top_frames"] = lambda: plot_top_frames(
            eigen.top_frames(model, site, spectrum.top(top), frames), frames
        )
        if frame.shape == (64, 64, 3) and (shape or x.ndim == 3):
            (episode,) = play(model, [level], max_steps=step + 1, seed=seed, env=subject.env)
            marks = landmarks_along(subject.env.make_level(level), episode.actions[:step])[-1]
            drawn |= {"geometry": geometry_of(model), "landmarks": marks}
            figures["activations"] = lambda: plot_activations(spectrum, x, frame, **drawn)
            figures["filters"] = lambda: _responses(model, site, spectrum, top, frames, frame, marks)
        if isinstance(model, Agent):
            splits = eigen.trace(model, site, vector, frame)
            figures["connections"] = lambda: plot_connections(splits, frame, count=top)
    about = {"site": site, "direction": name, "weights": subject.weights}
    data = {
        "values": spectrum.values,
        "residual": eigen.residual(model, site, vector, frames),
        **({"inputs": names, "eigenvectors": spectrum.filters[:top] * model.scale.cpu()} if names else {}),
        **({"offsets": spectrum.offsets[:top]} if names else {}),
        "rank": int(spectrum.rank),
        "effective_rank": float(spectrum.effective_rank),
        "random_effective_ranks": effective_rank(torch.stack([eigenvalues(model, site, other) for other in others])),
        "connections": [_connection(split, top) for split in splits],
        **{"frames": "noise" if no_game else "game", "no_game": no_game, "centred": centred, "top": top},
        **{"level": level, "levels": levels, "start_level": start_level, "step": step, "seed": seed, **about},
        "environment": None if no_game else subject.task,
    }
    folder = subject.reserve(subject.folder(out, "decompose", site, name))
    write_tensors(folder / "spectrum.safetensors", vars(spectrum) | {"direction": vector}, {"format": FORMAT, **about})
    return save("decompose", folder, data, spectrum, figures)


def _responses(
    model: Any, site: str, spectrum: eigen.Spectrum, count: int, frames: np.ndarray, frame: np.ndarray, marks: Landmarks
) -> Figure:
    top, x = spectrum.top(count), eigen.layer_input(model, site, frame[None])
    peaks = {sign: eigen.top_frames(model, site, top, frames, count=_CROPS, sign=sign) for sign in (1, -1)}
    maps = top.activations(x)[0] if x.ndim > 2 else (top.filters * x.cpu()).unflatten(1, model.fc_input_shape).sum(1)
    field = model.receptive_field(site) if hasattr(model, "receptive_field") else 64
    return plot_responses(spectrum, peaks, frames, field, frame, maps, marks)


def _named(action: str | int | None, channel: int | None, file: PathLike | None, centred: bool) -> tuple[str, Any]:
    if [action, channel, file].count(None) != 2:
        raise InputError("give one of the arguments --action, --value, --channel and --direction")
    if file is not None:
        return f"file {as_path(file).name}", as_path(file)
    if channel is not None:
        return f"channel {channel}", channel
    spelled = str(action).strip().lower()
    return spelled if spelled == "value" else f"action {spelled}{' centred' * centred}", str(action)


def _frames(
    subject: Subject, levels: range, seed: int, random: np.random.Generator
) -> tuple[UInt8[np.ndarray, "level 64 64 3"], str]:
    """One early frame of play from each level. Where there is no game: noise, and the reason."""
    reason = "this agent has no ProcGen game"
    if subject.has_env:
        try:
            episodes = play(subject.agent, levels, max_steps=_EARLY_STEPS, seed=seed, env=subject.env)
            return np.stack([random.choice(episode.frames) for episode in episodes if episode.frames is not None]), ""
        except RunError as error:
            reason = str(error)
    return random.integers(256, size=(len(levels), 64, 64, 3), dtype=np.uint8), reason


def _connection(split: eigen.Split, count: int) -> dict[str, Any]:
    strongest = [
        {"direction": j, "eigenfilter": i, "term": split.terms[j, i], "peak": split.peaks[j, i]}
        for j, i in split.strongest(count)
    ]
    numbers = {name: getattr(split, name) for name in ("site", "total", "offset", "skip", "residual")}
    return {**numbers, "gate": split.terms.sum(), "strongest": strongest}
