"""The report: one HTML file that holds its own pictures, data, style and script."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from torch import nn

import bimpala.analyses
from bimpala import __version__, envs
from bimpala.analyses.commands import Command
from bimpala.analyses.options import Option, whole
from bimpala.analyses.outputs import Outputs
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.display import Parts, Shown
from bimpala.errors import InputError
from bimpala.files import fingerprint, plain
from bimpala.nn.file import kind_of
from bimpala.paths import PathLike, as_path
from bimpala.report import findings
from bimpala.report.contents import LEVELS, MAX_STEPS, Contents, check_play, compare_retrained, gather
from bimpala.report.saved import missing, read_cards
from bimpala.report.viewer import data_uri, viewer_data
from bimpala.viz.comparison import plot_curves
from bimpala.viz.eigenfilters import plot_spectra
from bimpala.viz.mazes import plot_policy
from bimpala.viz.png import panels, png

_PAGE = Path(__file__).parent / "assets"


@dataclass(frozen=True)
class Report(Shown):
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

    @property
    def data(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return plain(self) | {"bytes": self.path.stat().st_size}

    def summary(self) -> Parts:
        yield from (f"Left out {name}: {reason}." for name, reason in self.skipped.items())
        if self.missing:
            yield "Not in the page yet (--complete runs them all):"
            yield from (f"  {line}" for line in self.missing)
        training = f", {self.training_frames:,} training frames" if self.training_frames else ""
        counts = f"{self.frames:,} steps of play{training}, saved analyses: {len(self.analyses)}"
        yield f"Wrote {self.path} ({self.path.stat().st_size / 1e6:.1f} MB): {counts}."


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
    retrained: Sequence[PathLike] = (),
    behaviour: Any = "corner",
    game: str | None = None,
    mode: str | None = None,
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
        retrained: Runs that were trained anew without some levels, whose `behaviour` is set beside the agent's.
        device: Where the agent runs. By default the CPU, and for a replay the kind that trained the run.
    """
    subject = Subject.open(agent, device, into, game, env, mode=mode)
    levels = [int(level) for level in levels]
    check_play(subject, levels, max_steps, seed)
    home = subject.home if analyses is None else as_path(analyses)
    if analyses is not None and (complete or not home.is_dir()):
        raise InputError(
            "give either --analyses or --complete" if complete else f"there is no folder of analyses at {home}"
        )
    path = as_path(out)
    outputs = _reserve(path)
    runs = [retrained] if isinstance(retrained, str | os.PathLike) else retrained
    retraining = list(compare_retrained(subject, behaviour, runs, into))
    for kind, options in missing(subject, read_cards(home, subject)[0]).items() if complete else ():
        print(f"Running {kind}", file=sys.stderr)
        getattr(bimpala.analyses, kind.split()[0])(
            agent, **options, game=game, mode=mode, env=env, into=into, device=device
        )
    contents = gather(subject, levels, max_steps, seed, replay, home, device, retraining)
    viewer = viewer_data(contents)
    outputs.write_bytes(path.name, _page(contents, viewer).encode(errors="replace"))
    names, frames = tuple(analysis.name for analysis in contents.analyses), sum(map(len, contents.walk.steps))
    return Report(path, frames, len(viewer["samples"]), names, tuple(contents.missing.values()), contents.skipped)


def _reserve(path: Path) -> Outputs:
    """Refuse, before the work, a path where the page cannot go or would replace a file that is no report."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"the report is one page: name a file that ends in .html, not {path}")
    outputs = Outputs(path.parent, "report")
    if path.is_file() and not outputs.lists(path.name):  # an earlier release's page is known by its title
        with path.open("rb") as file:
            if " · bimpala report</title>".encode() in file.read(8192):
                outputs.adopt([path.name])
    outputs.check([path.name])
    return outputs


def _page(contents: Contents, viewer: dict[str, Any]) -> str:
    environment = Environment(
        loader=FileSystemLoader(_PAGE), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"png": data_uri, "drawn": png, "panels": panels}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    agent, curves = contents.agent, plot_curves(contents.curves) if contents.curves else None
    if curves:
        curves.axes[0].set_ylabel("")  # the page's header names the game
    return environment.get_template("report.html").render(
        contents=contents,
        origin=agent.origin,
        findings=_findings(contents),
        captions=yaml.safe_load((_PAGE / "captions.yaml").read_bytes()),
        result=_result(*contents.result[:2]),
        kind=getattr(agent, "options", {}).get("gate", type(agent).__name__)
        if kind_of(agent)
        else type(agent).__name__,
        parameters=sum(weight.numel() for weight in agent.parameters()),
        weights=fingerprint(agent.state_dict()),
        version=__version__,
        viewer=viewer,
        curves=curves,
        policies={level: plot_policy(policy) for level, policy in contents.policies.items()},
        spectra=plot_spectra(contents.spectra) if contents.spectra else None,
    )


def _findings(contents: Contents) -> dict[str, Any]:
    """By section, for those that do not open with a saved analysis's."""
    return {
        "result": findings.result(*contents.result),
        "play": findings.play(contents.walk.episodes, contents.max_steps),
        "curves": contents.curves and findings.learning(contents.curves),
        "policy": contents.policies and findings.policy(contents.policies.values()),
        "retraining": next(iter(contents.retraining), None),
        "spectra": contents.spectra and findings.spectra(contents.spectra),
        "skipped": "These parts were found, but could not be shown.",
    }


def _result(*players: envs.Evaluation) -> list[list[str]]:
    rows = {"share solved": ("solved", ".2f"), "return": ("mean_return", ".1f"), "episode steps": ("mean_steps", ".1f")}
    cells = ([title, *(format(getattr(each, name), spec) for each in players)] for title, (name, spec) in rows.items())
    return [["", "the agent", "random actions"], *cells]


COMMAND = Command(
    write_report,
    None,
    {
        "--out": Option("the page"),
        "--level": Option("levels to play", whole, nargs="+", dest="levels"),
        "--replay": Option("find training frames by training again from the tape", const=True),
        "--analyses": Option("the folder of saved analyses (default: where commands save them)"),
        "--retrained": Option("runs trained without some levels, to compare on --behaviour", nargs="+", metavar="RUN"),
        "--complete": Option("first run the analyses that are missing", const=True),
    },
)
