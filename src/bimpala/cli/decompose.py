"""Write a bilinear layer's output along one direction as a sum of squared eigenfilters, and draw them."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from bimpala import eigen
from bimpala.cli.arguments import add_agent, add_out, integer
from bimpala.cli.frames import played_frames
from bimpala.cli.output import Output, save_results, table
from bimpala.eigen.layers import find_gate
from bimpala.eigen.spectrum import effective_rank, eigenvalues
from bimpala.envs import play
from bimpala.envs.procgen import MAX_SEED
from bimpala.errors import InputError, RunError, check_range
from bimpala.files import RESULT_FORMAT, fingerprint, write_tensors
from bimpala.nn import Agent, load
from bimpala.nn.file import analyses_folder
from bimpala.viz.connections import plot_connections
from bimpala.viz.eigenfilters import MAX_PANELS, plot_activations, plot_filters, plot_spectra, plot_top_frames

MAX_LEVELS = 10_000
_EARLY_STEPS, _RANDOM_DIRECTIONS = 16, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent(parser)
    parser.add_argument("--site", default="fc", help="a gate such as stage1.block0.gate, or fc (the default)")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--action", help="left, right, up, down, another ProcGen name, a row's number, or value")
    which.add_argument("--value", dest="action", action="store_const", const="value", help="the value head")
    which.add_argument("--channel", type=integer, help="one output of the layer")
    which.add_argument("--direction", type=Path, metavar="FILE", help="text or .npy, with a number for each output")
    parser.add_argument("--centred", action="store_true", help="for an action, subtract the mean row of the head")
    parser.add_argument("--top", type=integer, default=4, help="how many eigenfilters to draw (default: 4)")
    parser.add_argument("--levels", type=integer, default=64, help="levels to take a frame from (default: 64)")
    parser.add_argument("--start_level", type=integer, default=1_000_000, help="the first (default: 1000000)")
    parser.add_argument("--level", type=integer, help="the level to draw on (default: the first)")
    parser.add_argument("--step", type=integer, default=0, help="steps to play it before drawing (default: 0)")
    parser.add_argument("--seed", type=integer, default=0, help="seed for play and random directions (default: 0)")
    add_out(parser)


def run(args: argparse.Namespace) -> Output:
    check_range("top", args.top, 1, MAX_PANELS)
    check_range("levels", args.levels, 1, MAX_LEVELS)
    check_range("start_level", args.start_level, 0, MAX_SEED - args.levels)
    check_range("seed", args.seed, 0, 2**63)
    level = args.start_level if args.level is None else args.level
    agent = load(args.agent).to(args.device)
    site = find_gate(agent, args.site)[0]
    name, direction = _direction(agent, site, args)
    spectrum = eigen.decompose(agent, site, direction)

    random = np.random.default_rng(args.seed)
    others = torch.from_numpy(random.normal(size=(_RANDOM_DIRECTIONS, len(direction))))
    others *= direction.norm() / others.norm(dim=1, keepdim=True)
    chance = effective_rank(torch.stack([eigenvalues(agent, site, other) for other in others]))
    spectra = {name: spectrum, "a random direction, as long": eigen.decompose(agent, site, others[0])}
    if args.channel is None:
        channel = int(direction.abs().argmax())
        spectra[f"channel {channel}, its largest"] = eigen.decompose(agent, site, channel)
    shape = agent.fc_input_shape if site == "fc" else None
    figures = {"spectra": plot_spectra(spectra), "filters": plot_filters(spectrum, count=args.top, input_shape=shape)}

    frames, missing, splits = *_frames(agent, args, random), []
    if not missing:
        (frame,) = played_frames(agent, [level], [args.step], args.seed)
        x, splits = eigen.layer_input(agent, site, frame[None])[0], eigen.trace(agent, site, direction, frame)
        figures["activations"] = plot_activations(
            spectrum, x, frame, count=args.top, input_shape=shape, geometry=agent.geometry
        )
        figures["top_frames"] = plot_top_frames(eigen.top_frames(agent, site, spectrum.top(args.top), frames), frames)
        figures["connections"] = plot_connections(splits, frame, count=args.top)

    data = {
        "values": spectrum.values,
        "residual": eigen.residual(agent, site, direction, frames),
        "rank": int(spectrum.rank),
        "effective_rank": float(spectrum.effective_rank),
        "random_effective_ranks": chance,
        "connections": [_connection(split, args.top) for split in splits],
        "site": site,
        "direction": name,
        "frames": "noise" if missing else "game",
        "level": level,
        **{option: getattr(args, option) for option in ("centred", "top", "levels", "start_level", "step", "seed")},
        "weights": fingerprint(agent.state_dict()),
    }
    folder = args.out or analyses_folder(args.agent) / re.sub(r"[^\w.]+", "-", f"decompose {site} {name}")
    for stale in ("result.json", "activations.png", "top_frames.png", "connections.png"):
        (folder / stale).unlink(missing_ok=True)  # without a game, this run draws no frames to replace them
    header = {"format": RESULT_FORMAT, **{key: data[key] for key in ("site", "direction", "weights")}}
    write_tensors(folder / "spectrum.safetensors", vars(spectrum) | {"direction": direction}, header)
    shares = spectrum.values.abs().cumsum(0) / spectrum.values.abs().sum().clamp(min=1e-300)
    rows = [(i, f"{value:+.4g}", f"{shares[i]:.1%}") for i, value in enumerate(spectrum.values[: max(args.top, 8)])]
    where = f"frames of noise, since {missing}" if missing else "frames of play"
    return Output(
        data,
        [
            table(f"{site}, {name}", ("eigenfilter", "λ", "share of Σ|λ| so far"), rows),
            f"Rank {data['rank']}; effective rank {data['effective_rank']:.1f}, against {chance.min():.1f} to "
            f"{chance.max():.1f} for {_RANDOM_DIRECTIONS} random directions.",
            f"The eigenfilters rebuild the layer to {data['residual']:.1e} (relative) on {len(frames):,} {where}.",
            f"{save_results(folder, data, figures)}, spectrum.safetensors",
        ],
    )


def _direction(agent: Agent, site: str, args: argparse.Namespace) -> tuple[str, Float[Tensor, " out"]]:
    if args.action is not None:
        given, spelled = args.action, args.action.strip().lower()
        name = spelled if spelled == "value" else f"action {spelled}{' centred' * args.centred}"
    elif args.channel is not None:
        given, name = args.channel, f"channel {args.channel}"
    else:
        given, name = args.direction, f"file {args.direction.name}"
    direction = eigen.as_direction(agent, site, given, centred=args.centred)
    if direction.ndim != 1:
        raise InputError(f"{given} holds {len(direction)} directions; give one, or call eigen.decompose in Python")
    if not direction.any():
        raise InputError(f"the direction ({name}) is zero, so it has no eigenfilters")
    return name, direction


def _frames(
    agent: Agent, args: argparse.Namespace, random: np.random.Generator
) -> tuple[UInt8[np.ndarray, "level 64 64 3"], str]:
    """One early frame of play from each level. Where there is no game: noise, and the reason."""
    missing = "this agent has no ProcGen game"
    if agent.origin.game is not None:
        levels = range(args.start_level, args.start_level + args.levels)
        try:
            episodes = play(agent, levels, max_steps=_EARLY_STEPS, seed=args.seed)
            return np.stack([random.choice(episode.frames) for episode in episodes if episode.frames is not None]), ""
        except RunError as error:
            missing = str(error)
    return random.integers(256, size=(args.levels, 64, 64, 3), dtype=np.uint8), missing


def _connection(split: eigen.Split, count: int) -> dict[str, Any]:
    strongest = [
        {"direction": j, "eigenfilter": i, "term": split.terms[j, i], "peak": split.peaks[j, i]}
        for j, i in split.strongest(count)
    ]
    numbers = {name: getattr(split, name) for name in ("site", "total", "offset", "skip", "residual")}
    return {**numbers, "gate": split.terms.sum(), "strongest": strongest}
