"""The command `decompose`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import UInt8
from matplotlib.figure import Figure
from torch import nn

from bimpala import eigen
from bimpala.analyses.frames import played_frames
from bimpala.analyses.numbers import OPTIONAL, Finding, Numbers
from bimpala.analyses.old_commands import Command
from bimpala.analyses.options import Option, whole
from bimpala.analyses.results import FORMAT, Analysis, save
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.display import Parts
from bimpala.display.words import span, term_name
from bimpala.eigen.layers import find_gate
from bimpala.eigen.spectrum import effective_rank, eigenvalue_table, eigenvalues, largest_values
from bimpala.envs.base import HELD_OUT, Environment
from bimpala.envs.geometry import Landmarks, geometry_of
from bimpala.envs.maze import landmarks_along
from bimpala.envs.play import Episode, level_range, play
from bimpala.errors import InputError, RunError, integer
from bimpala.nn import Agent
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.tensors import write_tensors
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

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_LEVELS = 10_000
_FILE = "spectrum.safetensors"
_EARLY_STEPS, _RANDOM_DIRECTIONS, _CROPS = 16, 16, 3


@dataclass(frozen=True)
class Term:
    """One eigenfilter of one direction of a layer: what it adds, and where it adds most."""

    direction: int
    eigenfilter: int
    term: float
    peak: list[int]


@dataclass(frozen=True)
class Connection:
    """An `eigen.Split` of one earlier layer: total = gate + skip + offset."""

    site: str
    total: float
    offset: float
    skip: float
    residual: float
    gate: float
    strongest: list[Term]


@dataclass(frozen=True, kw_only=True)
class Decomposed(Numbers):
    """One direction's eigenvalues. Only an MLP has `inputs`, and `eigenvectors` and `offsets` over them."""

    COMMAND = "decompose"
    PICTURES = ("filters", "activations", "top_frames", "spectra", "connections")

    values: list[float]
    residual: float
    inputs: list[str] | None = field(default=None, metadata=OPTIONAL)
    eigenvectors: list[list[float]] | None = field(default=None, metadata=OPTIONAL)
    offsets: list[float] | None = field(default=None, metadata=OPTIONAL)
    rank: int
    effective_rank: float
    random_effective_ranks: list[float]
    connections: list[Connection]
    frames: str
    no_game: str = "this agent has no ProcGen game"
    centred: bool
    top: int
    level: int
    levels: int
    start_level: int
    step: int
    seed: int
    site: str
    direction: str
    weights: str
    environment: str | None = None

    def summary(self) -> Parts:
        yield largest_values(f"{self.site}, {self.direction}", term_name([self.site]), self.values, max(self.top, 8))
        chance = self.random_effective_ranks
        yield (
            f"Rank {self.rank}; effective rank {self.effective_rank:.1f}, against {min(chance):.1f} to "
            f"{max(chance):.1f} for {len(chance)} random directions."
        )
        where = "frames of play" if self.frames == "game" else f"frames of noise, since {self.no_game}"
        yield f"They sum to the layer's output with a residual of {self.residual:.1e} on {self.levels:,} {where}."

    def table(self) -> "DataFrame":
        return eigenvalue_table(self.values)

    def finding(self) -> Finding:
        sizes = np.abs(self.values)
        top = sizes[: self.top]
        kind = f"{term_name([self.site])}s"
        sentence = (
            f"The largest {len(top)} of these {len(sizes)} {kind} hold {top.sum() / (sizes.sum() or 1):.0%} of the "
            f"total size; the effective rank is {self.effective_rank:.0f}, and "
            f"{span(self.random_effective_ranks, '.0f')} for random mixes of outputs."
        )
        return Finding(f"The {kind} of {self.site} for {self.direction}", sentence, {})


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
    mode: str | None = None,
    env: Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis[Decomposed]:
    """Write a bilinear layer's output along one direction as a sum of squared eigenfilters, and draw them.

    Give one of `action` (which may be "value"), `channel` and `direction`. The `result` is an `eigen.Spectrum`.
    """
    top, seed = integer("top", top, 1, MAX_PANELS), integer("seed", seed, 0, 2**63)
    chosen, level = level_range(start_level, levels, MAX_LEVELS), start_level if level is None else level
    subject = Subject.open(agent, device=device, into=into, game=game, env=env, mode=mode)
    model, site = subject.agent, find_gate(subject.agent, site)[0]
    name, given = _named(action, channel, direction, centred)
    vector = eigen.as_direction(model, site, given, centred=centred)
    if vector.ndim != 1:
        raise InputError(f"{given} holds {len(vector)} directions; give one, or call eigen.decompose in Python")
    if not vector.any():
        raise InputError(f"the direction ({name}) is zero, so it has no eigenfilters")
    folder = subject.folder(out, "decompose", site, name)
    pictures = Decomposed.PICTURES if subject.has_env else ("filters", "spectra")
    outputs = subject.reserve(Decomposed, folder, pictures=pictures, files=[_FILE], inputs=[direction])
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

    frames, moments, no_game = _frames(subject, chosen, seed, random)
    splits = []
    if not no_game:
        (frame,) = played_frames(model, [level], [step], seed, subject.env)
        x = eigen.layer_input(model, site, frame[None])[0]
        figures["top_frames"] = lambda: _top_frames(subject, site, spectrum.top(top), frames, moments)
        if frame.shape == (64, 64, 3) and (shape or x.ndim == 3):
            (episode,) = play(model, [level], max_steps=step + 1, seed=seed, env=subject.env)
            marks = landmarks_along(subject.env.make_level(level), episode.actions[:step])[-1]
            drawn |= {"geometry": geometry_of(model), "landmarks": marks}
            figures["activations"] = lambda: plot_activations(spectrum, x, frame, **drawn)
            figures["filters"] = lambda: _responses(model, site, spectrum, top, frames, frame, marks)
        if isinstance(model, Agent):
            splits = eigen.trace(model, site, vector, frame)
            figures["connections"] = lambda: plot_connections(splits, frame, count=top)
    numbers = Decomposed(
        values=spectrum.values.tolist(),
        residual=eigen.residual(model, site, vector, frames),
        inputs=names or None,
        eigenvectors=(spectrum.filters[:top] * model.scale.cpu()).tolist() if names else None,
        offsets=spectrum.offsets[:top].tolist() if names else None,
        rank=int(spectrum.rank),
        effective_rank=float(spectrum.effective_rank),
        random_effective_ranks=[float(effective_rank(eigenvalues(model, site, other))) for other in others],
        connections=[_connection(split, top) for split in splits],
        frames="noise" if no_game else "game",
        no_game=no_game,
        centred=centred,
        top=top,
        level=level,
        levels=levels,
        start_level=start_level,
        step=step,
        seed=seed,
        site=site,
        direction=name,
        weights=subject.weights,
        environment=None if no_game else subject.task,
    )
    tensors = vars(spectrum) | {"direction": vector}
    about = {"format": FORMAT, "site": site, "direction": name, "weights": subject.weights}
    return save(numbers, outputs, spectrum, figures, {_FILE: lambda path: write_tensors(path, tensors, about)})


def _responses(
    model: Any, site: str, spectrum: eigen.Spectrum, count: int, frames: np.ndarray, frame: np.ndarray, marks: Landmarks
) -> Figure:
    top, x = spectrum.top(count), eigen.layer_input(model, site, frame[None])
    peaks = {sign: eigen.top_frames(model, site, top, frames, count=_CROPS, sign=sign) for sign in (1, -1)}
    maps = top.activations(x)[0] if x.ndim > 2 else (top.filters * x.cpu()).unflatten(1, model.fc_input_shape).sum(1)
    reach = model.receptive_field(site) if hasattr(model, "receptive_field") else 64
    return plot_responses(spectrum, peaks, frames, reach, frame, maps, marks)


def _named(action: str | int | None, channel: int | None, file: PathLike | None, centred: bool) -> tuple[str, Any]:
    if [action, channel, file].count(None) != 2:
        raise InputError("give one of the arguments --action, --value, --channel and --direction")
    if file is not None:
        return f"file {as_path(file).name}", as_path(file)
    if channel is not None:
        return f"channel {channel}", channel
    spelled = str(action).strip().lower()
    return spelled if spelled == "value" else f"action {spelled}{' centred' * centred}", str(action)


def _top_frames(
    subject: Subject, site: str, top: eigen.Spectrum, frames: np.ndarray, moments: list[tuple[Episode, int]]
) -> Figure:
    found = eigen.top_frames(subject.agent, site, top, frames)
    if found.grid != (1, 1):  # a box marks a place in the frame itself
        return plot_top_frames(found, frames)
    env = subject.env
    drawn: Any = {i: moments[i][0].shown(env, [moments[i][1]])[0] for i in found.indices.unique().tolist()}
    return plot_top_frames(found, drawn)


def _frames(
    subject: Subject, levels: range, seed: int, random: np.random.Generator
) -> tuple[UInt8[np.ndarray, "level 64 64 3"], list[tuple[Episode, int]], str]:
    """One early frame of play from each level, with its episode and step. Without a game: noise, and the reason."""
    reason = "this agent has no ProcGen game"
    if subject.has_env:
        try:
            episodes = play(subject.agent, levels, max_steps=_EARLY_STEPS, seed=seed, env=subject.env)
            moments = [(episode, int(random.choice(len(episode.actions)))) for episode in episodes]
            return np.stack([each.frames[step] for each, step in moments if each.frames is not None]), moments, ""
        except RunError as error:
            reason = str(error)
    return random.integers(256, size=(len(levels), 64, 64, 3), dtype=np.uint8), [], reason


def _connection(split: eigen.Split, count: int) -> Connection:
    strongest = [Term(j, i, float(split.terms[j, i]), split.peaks[j, i].tolist()) for j, i in split.strongest(count)]
    gate = float(split.terms.sum())
    return Connection(split.site, split.total, split.offset, split.skip, split.residual, gate, strongest)


COMMAND = Command(
    decompose,
    Decomposed,
    {
        "--site": Option("a gate, such as stage1.block0.gate or fc"),
        "--top": Option("how many eigenfilters to draw", whole),
        "--levels": Option("levels to take a frame from", whole),
        "--level": Option("the level to draw on (default: the first)", whole),
    },
)
