"""The command `decompose`."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from bimpala import eigen
from bimpala.analyses.analysis import Analysis
from bimpala.analyses.scenes import EarlyFrames, Scene
from bimpala.analyses.subject import Source, Subject
from bimpala.eigen import LayerSpectrum
from bimpala.eigen.circuits.decision import NoCircuit
from bimpala.eigen.circuits.finding import pixel_maps
from bimpala.eigen.layers import find_gate
from bimpala.envs.geometry import UNPLACED, geometry_of
from bimpala.errors import InputError, integer
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.tensors import fingerprint
from bimpala.viz.eigenfilters import MAX_PANELS
from bimpala.viz.layer_spectrum import SpectrumFigures

MAX_LEVELS = 10_000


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
    start_level: int | None = None,
    level: int | None = None,
    step: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    **options: Any,
) -> Analysis[LayerSpectrum]:
    """Write a bilinear layer's output along one direction as a sum of squared eigenfilters, and draw them.

    Args:
        agent: A bundled name (maze), a run folder, a checkpoint, an agent file or a state dict.
        site: A gate, such as stage1.block0.gate or fc.
        action: The direction of an action at fc: left, right, up, down, stay, another name or number, or value.
        channel: The direction of one of the layer's outputs.
        direction: A file with one number for each of the layer's outputs: .npy, .pt, .csv or text.
        centred: For an action, subtract the mean logit, on which no policy depends.
        top: How many eigenfilters to draw.
        levels: How many held-out levels to take a frame from, to check the sum and find what excites each filter.
        start_level: Take those from this level on, whether or not they are held out.
        level: The level over which to draw the filters' maps. By default, the first of those.
        step: The step of that level. By default, 0.
        seed: For the actions, and for the random directions.
        out: A folder for the result. By default, a new one under analyses/.
        options: How to load the agent: `at`, `game`, `mode`, `env`, `into` and `device`, as for `Subject.open`.
    """
    top = integer("top", top, 1, MAX_PANELS)
    seed = integer("seed", seed, 0, 2**63)
    subject = Subject.open(agent, **options)
    model = subject.agent
    site = find_gate(model, site)[0]
    name, vector = _direction(model, site, action, channel, direction, centred)
    early = EarlyFrames.of(subject, integer("levels", levels, 1, MAX_LEVELS), start_level, seed)
    no_map = _why_no_map(model, site, early)
    if no_map and (level is not None or step is not None):
        raise InputError(f"--level and --step choose the frame under a map, and there is no map: {no_map}")
    scene = None if no_map else Scene.at(subject, early.episodes[0].level if level is None else level, step or 0, seed)

    settings = early.settings() | (scene.settings if scene else {})
    settings |= {"site": site, "direction": name, "direction_fingerprint": fingerprint({"direction": vector})}
    settings |= {"centred": centred, "top": top, "seed": seed}
    destination = subject.destination(["decompose", site, name], settings, out)

    labels = {"direction": name, "shown": top, "no_game": early.no_game, "weights": subject.weights}
    found = LayerSpectrum.of(model, site, vector, early.frames, seed, **labels)
    drawings = SpectrumFigures(
        model=model,
        found=found,
        frames=early.frames,
        picture=None if early.no_game else lambda index: early.picture(index, subject.env),
        frame=scene.frames[0] if scene else None,
        landmarks=scene.maze.landmarks if scene and scene.maze else None,
        seed=seed,
    ).by_name()
    return destination.save(replace(found, drawings=drawings))


def _direction(
    model: Any, site: str, action: str | int | None, channel: int | None, file: PathLike | None, centred: bool
) -> tuple[str, Tensor]:
    """Its name, and its vector."""
    if [action, channel, file].count(None) != 2:
        raise InputError("give one of the arguments --action, --value, --channel and --direction")
    path = None if file is None else as_path(file)
    vector = eigen.as_direction(model, site, path, action=action, channel=channel, centred=centred)
    word = str(action).strip().lower()
    if path is not None:
        name = f"file {path.name}"
    elif channel is not None:
        name = f"channel {channel}"
    elif centred:
        name = f"action {word} centred"
    else:
        name = word if word == "value" else f"action {word}"
    if vector.ndim != 1:
        raise InputError(f"{path} holds {len(vector)} directions; give one, or call eigen.decompose in Python")
    if not vector.any():
        raise InputError(f"the direction ({name}) is zero, so it has no eigenfilters")
    return name, vector


def _why_no_map(model: Any, site: str, early: EarlyFrames) -> str:
    """Empty if what the layer's eigenfilters read can be laid over a picture of the game."""
    if early.no_game or early.frames.shape[1:] != (64, 64, 3):
        return early.no_game or "the observations are no pictures"
    if find_gate(model, site)[1].left.weight.ndim == 4:
        return "" if geometry_of(model).placed else UNPLACED
    try:
        pixel_maps(model, early.frames[:1], actions=[0])
    except NoCircuit as error:
        return str(error)
    return ""
