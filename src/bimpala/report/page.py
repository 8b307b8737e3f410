"""The report: one HTML file that holds its own pictures, data, style and script."""

import base64
import io
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

import bimpala.analyses
from bimpala import __version__, envs
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.dual import Attribution
from bimpala.envs.base import Frame
from bimpala.errors import InputError
from bimpala.files import fingerprint, write_bytes
from bimpala.geometry import geometry_of
from bimpala.nn.file import kind_of
from bimpala.paths import PathLike, as_path
from bimpala.report.contents import LEVELS, MAX_STEPS, Contents, check_play, gather
from bimpala.report.saved import missing, read_cards
from bimpala.viz.attribution import action_name
from bimpala.viz.comparison import plot_curves
from bimpala.viz.eigenfilters import plot_spectra
from bimpala.viz.mazes import plot_policy
from bimpala.viz.observations import picture

_PAGE = Path(__file__).parent / "assets"
_MOST_NUMBERS = 16


@dataclass(frozen=True)
class Report:
    """A page that was written.

    Attributes:
        analyses: The folders of the saved analyses that it shows.
        missing: The commands that would add the rest.
        skipped: What was found but left out, and why.
    """

    path: Path
    frames: int
    training_frames: int
    analyses: tuple[str, ...]
    missing: tuple[str, ...]
    skipped: dict[str, str]


def write_report(
    agent: Source,
    out: PathLike = "report.html",
    *,
    levels: Sequence[int] = LEVELS,
    max_steps: int = MAX_STEPS,
    seed: int = 0,
    replay: bool = False,
    analyses: PathLike | None = None,
    complete: bool = False,
    game: str | None = None,
    env: envs.Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
) -> Report:
    """Write one self-contained HTML page: an episode viewer, with the agent's curves, spectra and saved analyses.

    Args:
        agent: Anything that `load` takes, or a network. A run folder adds its learning curves and training frames.
        levels: The levels to play, for at most `max_steps` each, with actions sampled under `seed`.
        replay: Find the training frames by training again from the tape, instead of in the recorded history.
        analyses: The folder of saved analyses. By default, where the commands save them.
        complete: First run and save each analysis that is missing.
        device: Where the agent runs. By default the CPU, and for a replay the kind that trained the run.
    """
    subject, levels = Subject.open(agent, device, into, game, env), [int(level) for level in levels]
    check_play(subject, levels, max_steps, seed)
    home = subject.home if analyses is None else as_path(analyses)
    if analyses is not None and (complete or not home.is_dir()):
        raise InputError(
            "give either --analyses or --complete" if complete else f"there is no folder of analyses at {home}"
        )
    path = check_out(out)
    for kind, options in missing(subject, read_cards(home, subject.weights)[0]).items() if complete else ():
        print(f"Running {kind}", file=sys.stderr)
        getattr(bimpala.analyses, kind.split()[0])(agent, **options, game=game, env=env, into=into, device=device)
    contents = gather(subject, levels, max_steps, seed, replay, home, device)
    viewer = _viewer(contents)
    write_bytes(path, _page(contents, viewer).encode(errors="replace"))
    names, frames = tuple(analysis.name for analysis in contents.analyses), sum(map(len, contents.walk.steps))
    return Report(path, frames, len(viewer["samples"]), names, tuple(contents.missing.values()), contents.skipped)


def check_out(out: PathLike) -> Path:
    """Refuse, before the work, a path where the page cannot go or would replace another kind of file."""
    path = as_path(out)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"the report is one page: name a file that ends in .html, not {out}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _page(contents: Contents, viewer: dict[str, Any]) -> str:
    environment = Environment(
        loader=FileSystemLoader(_PAGE), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"png": _uri, "drawn": _drawn}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    agent = contents.agent
    return environment.get_template("report.html").render(
        contents=contents,
        origin=agent.origin,
        task=contents.task,
        kind=getattr(agent, "options", {}).get("gate", type(agent).__name__)
        if kind_of(agent)
        else type(agent).__name__,
        parameters=sum(weight.numel() for weight in agent.parameters()),
        weights=fingerprint(agent.state_dict()),
        version=__version__,
        viewer=viewer,
        curves=contents.curves and plot_curves(contents.curves),
        policies=[plot_policy({f"level {level}": policy}) for level, policy in contents.policies.items()],
        spectra=plot_spectra(contents.spectra) if contents.spectra else None,
    )


def _viewer(contents: Contents) -> dict[str, Any]:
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
        "source": shlex.quote(contents.source),
        "seed": str(contents.seed),  # JavaScript would round a large one
        "replay": contents.replay,
        "centres": {side: geometry.centres(side) for side in sides},
        "placed": hasattr(contents.agent, "fc_input_shape"),
        "inputs": getattr(contents.agent, "input_names", None),
        "actions": [{"name": name, "rows": rows} for name, rows in walk.actions.items()],
        "episodes": [
            {"level": int(e.level), "steps": steps, "rows": e.actions.tolist(), "rewards": e.rewards.tolist()}
            for e, steps in zip(walk.episodes, walk.steps, strict=True)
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
                **{name: getattr(sample, name) for name in ("level", "advantage")},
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


def _uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _frame(frame: Frame) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture(frame)).save(buffer, "PNG")
    return _uri(buffer.getvalue())


def _numbers(frame: Frame) -> list[float] | None:
    return frame.tolist() if frame.ndim == 1 and len(frame) <= _MOST_NUMBERS else None


def _drawn(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
