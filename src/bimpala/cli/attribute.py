"""Trace a decision, a layer's output or an eigenvalue to the training samples behind it."""

import argparse
import hashlib
import re
import shlex
import sys
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image, UnidentifiedImageError
from rich.table import Table

from bimpala import dual
from bimpala.cli.arguments import add_device, add_out, integer
from bimpala.cli.frames import played_frames
from bimpala.cli.output import Output, save_results, table, to_json
from bimpala.dual import Attribution, Sample, Verification
from bimpala.dual.layers import find
from bimpala.dual.questions import MAX_QUERIES
from bimpala.eigen.directions import read_direction
from bimpala.errors import InputError, check_range, first_line
from bimpala.files import checksum, fingerprint
from bimpala.nn import Agent, load
from bimpala.viz.attribution import action_name, plot_samples, plot_timeline

_DOUBTFUL_RESIDUAL = 1e-2
_QUESTION = ("site", "level", "step", "seed", "image", "action", "versus", "channel", "direction", "at")
_SETTINGS = (*_QUESTION, "eigenvalue", "centred", "replay", "steps", "top", "verify")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("--site", help="a layer with weights, or network for all of them (default: logits)")
    frames = parser.add_argument_group("which frames")
    frames.add_argument("--level", type=integer, nargs="+", help="levels to play (default: 1000000)")
    frames.add_argument("--step", type=integer, nargs="+", help="steps to play each for (default: 0)")
    frames.add_argument("--seed", type=integer, default=0, help="seed for playing, and for --verify (default: 0)")
    frames.add_argument("--image", type=Path, nargs="+", help="saved 64 × 64 frames, instead of levels")
    which = parser.add_argument_group("what to explain (default: the likeliest action)")
    one = which.add_mutually_exclusive_group()
    one.add_argument("--action", help="left, right, up, down, another ProcGen name, a row's number, or value")
    one.add_argument("--value", dest="action", action="store_const", const="value", help="the value")
    one.add_argument("--channel", type=integer, help="one output of the site")
    one.add_argument("--direction", type=Path, metavar="FILE", help="text or .npy, with a number for each output")
    which.add_argument("--versus", help="subtract this action's logit")
    which.add_argument("--eigenvalue", type=integer, nargs="+", metavar="I", help="of that direction; 0 is the top")
    which.add_argument("--centred", action="store_true", help="for an action's eigenvalue, subtract the mean row")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--replay", action="store_true", help="train again from the tape: any layer, every step")
    source.add_argument("--no_replay", action="store_true", help="read the records, even if they lack the early steps")
    parser.add_argument("--steps", type=integer, nargs=2, metavar=("FROM", "TO"), help="replay only these steps")
    parser.add_argument("--verify", type=float, nargs="?", const=0.005, metavar="SHARE", help="retrain without the top")
    parser.add_argument("--top", type=integer, default=10, help="samples to list at each end (default: 10)")
    parser.add_argument("--at", type=integer, help="ask about the run's last agent at or before this step")
    add_device(parser, default=None)
    add_out(parser)


def run(args: argparse.Namespace) -> Output:
    if not args.run.is_dir():
        raise InputError(f"{args.run} is not a run folder; only a run has a history (the bundled agents have none)")
    check_range("top", args.top, 1, 1000)
    if args.verify is not None:
        check_range("the share to drop", args.verify, 1e-9, 0.5)
    if (args.run / "history").is_dir() and not (args.run / "agent.safetensors").exists():
        raise InputError(f"{args.run} holds no agent; for another model, use bimpala.dual.layer_output in Python")
    agent = load(args.run, step=args.at)
    args.site = args.site or ("fc" if args.eigenvalue else "value" if str(args.action).lower() == "value" else "logits")
    places, frames = ([""] * len(args.eigenvalue), None) if args.eigenvalue else _frames(agent, args)
    question = _question(agent, frames, args)
    if args.out is not None:
        args.out.mkdir(parents=True, exist_ok=True)  # a bad path should not wait for the end of a replay
    options: dict[str, Any] = {"steps": args.steps and tuple(args.steps), "device": args.device}
    replay = args.replay or (False if args.no_replay else None)
    answers = dual.attribute(args.run, question, top=args.top, replay=replay, **options)
    args.replay = answers[0].drift is not None

    parts: list[Table | str] = []
    figures = {}
    for i, (answer, place) in enumerate(zip(answers, places, strict=True)):
        parts += _describe(answer, place, args)
        suffix, frame = f"-{i}" if len(answers) > 1 else "", None if frames is None else frames[i]
        figures[f"frames{suffix}"] = plot_samples(answer, frame)
        figures[f"timeline{suffix}"] = plot_timeline(answer)
        if answer.residual > _DOUBTFUL_RESIDUAL:
            advice = "" if args.replay else "; --replay does not depend on how records were rounded"
            print(f"bimpala: warning: the scores miss {answer.label} by {answer.residual:.1%}{advice}", file=sys.stderr)
    queries = [_data(*each) for each in zip(answers, places, strict=True)]
    about = {"settings": {name: getattr(args, name) for name in _SETTINGS}, "weights": fingerprint(agent.state_dict())}
    # The folder is named after everything that decides the answer, so that another question never replaces it.
    digest = hashlib.sha256(to_json([about, [checksum(x) for x in question.identity()]]).encode()).hexdigest()[:6]
    name = re.sub(r"[^\w.]+", "-", f"attribute {args.site} {answers[0].label} {places[0]}".strip())[:150]
    folder = args.out or args.run / "analyses" / f"{name}-{digest}"
    saved = save_results(folder, queries[0] | {"queries": queries} | about, figures)
    if args.verify is not None:
        checks = dual.verify(args.run, question, share=args.verify, seed=args.seed, replay=args.replay, **options)
        for query, check in zip(queries, checks, strict=True):
            query["verification"] = check
            parts.append(_checked(check, query["query"]))
        save_results(folder, queries[0] | {"queries": queries} | about, {})
    return Output(queries[0] | {"queries": queries} | about, [*parts, saved])


def _frames(agent: Agent, args: argparse.Namespace) -> tuple[list[str], UInt8[np.ndarray, "query 64 64 3"]]:
    """Each query's frame, and words for where it is from."""
    if args.image:
        if args.level or args.step:
            raise InputError("give either --image, or --level and --step")
        check_range("the number of images", len(args.image), 1, MAX_QUERIES)
        return [f"in {path.name}" for path in args.image], np.stack([_read_image(path) for path in args.image])
    levels, steps = args.level or [1_000_000], args.step or [0]
    check_range("levels × steps", len(levels) * len(steps), 1, MAX_QUERIES)
    frames = played_frames(agent, levels, steps, args.seed)
    return [f"at level {level}, step {step}" for level in levels for step in steps], frames


def _read_image(path: Path) -> UInt8[np.ndarray, "64 64 3"]:
    try:
        with Image.open(path) as image:
            if image.size != (64, 64):
                raise InputError(f"{path} is {image.width} × {image.height}, but a frame is 64 × 64")
            return np.asarray(image.convert("RGB"))
    except (UnidentifiedImageError, Image.DecompressionBombError, OSError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error


def _question(
    agent: Agent, frames: UInt8[np.ndarray, "query 64 64 3"] | None, args: argparse.Namespace
) -> dual.Question:
    direction = next((given for given in (args.action, args.channel, args.direction) if given is not None), None)
    if args.versus is not None and (frames is None or direction is not args.action):
        raise InputError("--versus goes only with an action's logit")
    if frames is None:
        if direction is None or args.level or args.step or args.image:
            raise InputError("--eigenvalue takes no frame, but one of --action, --value, --channel and --direction")
        return dual.eigenvalue(agent, args.site, direction, index=args.eigenvalue, centred=args.centred)
    if args.centred:
        raise InputError("--centred goes only with --eigenvalue; to compare actions, use --versus")
    if direction is args.action:
        return dual.decision(agent, frames, site=args.site, action=args.action, versus=args.versus)
    site = find(agent, args.site).layer.name
    return dual.layer_output(agent, site, frames, read_direction(args.direction) if args.direction else args.channel)


def _describe(answer: Attribution, place: str, args: argparse.Namespace) -> list[Table | str]:
    def samples(title: str, chosen: tuple[Sample, ...]) -> Table:
        columns = ("training step", "score", "attention (σ)", "level", "episode step", "action", "advantage")
        return table(title, columns, [_row(answer, sample) for sample in chosen])

    numbers = [f"{x:+.6g}" for x in (answer.output, answer.base, answer.attributed)] + [f"{answer.residual:.1e}"]
    covered = answer.coverage
    coverage = (
        f"Covers {covered.unit} {covered.first:,} to {covered.last:,} of {covered.total:,}, "
        f"which made {covered.share:.1%} of the weight change."
    )
    if answer.drift is not None:
        coverage += f" Replay drift: {answer.drift:.1e}."
    elif covered.first:
        coverage += f" Earlier steps are in the base; to score them too: {_replay_command(args)}"
    by_action: dict[Any, float] = defaultdict(float)
    for action, total in answer.totals.get("action", {}).items():
        by_action[action_name(answer, int(action))] += total
    totals = {key: value for key, value in (answer.totals | {"action": by_action}).items() if len(value) > 1}
    return [
        table(f"{answer.label} {place}".strip(), ("output", "base", "attributed", "residual"), [numbers]),
        samples("Raised it most", answer.supporting),
        samples("Lowered it most", answer.opposing),
        *(f"By {key}: {_extremes(value, 3 if key in ('level', 'episode') else 99)}" for key, value in totals.items()),
        f"Scores cancel: over {answer.samples:,} samples Σ|score| is {answer.cancellation:,.0f}× their sum, "
        f"and those listed hold {answer.shown:.2%} of it.",
        coverage,
        "",
    ]


def _row(answer: Attribution, sample: Sample) -> list[object]:
    known = sample.action is not None
    about = [sample.level, sample.step, action_name(answer, sample.action or 0), f"{sample.advantage or 0:+.2f}"]
    attention = "" if sample.attention is None else f"{sample.attention:+.1f}"
    return [f"{sample.id:,}", f"{sample.score:+.4g}", attention, *(about if known else [""] * len(about))]


def _extremes(totals: dict[Any, float], count: int) -> str:
    words = [f"{name} {total:+.3g}" for name, total in sorted(totals.items(), key=lambda item: -item[1])]
    return ", ".join(words if len(words) <= 2 * count else [*words[:count], "…", *words[-count:]])


def _replay_command(args: argparse.Namespace) -> str:
    words = ["bimpala", "attribute", args.run]
    for name in _QUESTION:
        if (value := getattr(args, name)) is not None and (name, value) != ("seed", 0):
            words += [f"--{name}", *(value if isinstance(value, list) else [value])]
    return shlex.join([*map(str, words), "--replay"])


def _checked(check: Verification, place: str) -> Table:
    rows = [("highest score", check.top), ("highest score, as the scores predict", check.predicted)]
    rows += [] if check.attention is None else [("highest raw attention", check.attention)]
    rows += [(f"random, trial {i + 1}", change) for i, change in enumerate(check.random)]
    title = f"Trained again on the same experience, without {check.dropped:,} samples: {check.label} {place}"
    return table(title, ("dropped", "change"), [(name, f"{change:+.4g}") for name, change in rows])


def _data(answer: Attribution, place: str) -> dict[str, Any]:
    data = {field.name: getattr(answer, field.name) for field in fields(answer)}
    for name in ("supporting", "opposing", "attended"):
        data[name] = [{key: value for key, value in vars(sample).items() if key != "frame"} for sample in data[name]]
    data["top"] = data.pop("supporting")
    return data | {"query": place, "verification": None}
