"""The report: one HTML file that holds its own pictures, data, style and script."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

import bimpala.analyses
from bimpala import envs
from bimpala.analyses.old_commands import Command
from bimpala.analyses.options import Option, whole
from bimpala.analyses.outputs import Outputs
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.display import Parts, Shown
from bimpala.errors import InputError
from bimpala.report.contents import MAX_STEPS, Request, check_play, compared_behaviours, gather
from bimpala.report.rendering import render
from bimpala.report.retraining.runs import read_groups
from bimpala.report.saved import missing, read_cards
from bimpala.report.viewer import viewer_data
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.plain import plain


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
    levels: Sequence[int] | None = None,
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
        levels: The levels to play, for at most `max_steps` each, with actions sampled under `seed`. By default,
            four telling ones, with failures among them if there are any.
        replay: Find the training frames by training again from the tape, instead of in the recorded history.
        analyses: The folder of saved analyses. By default, where the commands save them.
        complete: First run and save each analysis that is missing.
        retrained: Runs that were trained otherwise, whose play and `behaviour` are set beside the agent's. Those that
            differ only in their seed form a group.
        device: Where the agent runs. By default the CPU, and for a replay the kind that trained the run.
    """
    subject = Subject.open(agent, device=device, into=into, game=game, env=env, mode=mode)
    levels = None if levels is None else [int(level) for level in levels]
    check_play(subject, levels, max_steps, seed)
    home = subject.home if analyses is None else as_path(analyses)
    if analyses is not None and (complete or not home.is_dir()):
        raise InputError(
            "give either --analyses or --complete" if complete else f"there is no folder of analyses at {home}"
        )
    path = as_path(out)
    outputs = _reserve(path)
    runs = [retrained] if isinstance(retrained, str | os.PathLike) else retrained
    groups = read_groups(subject, runs, into) if runs else []
    behaviours = compared_behaviours(subject, behaviour) if runs else {}
    for kind, options in missing(subject, read_cards(home, subject)[0]).items() if complete else ():
        print(f"Running {kind}", file=sys.stderr)
        analyse = getattr(bimpala.analyses, kind.split()[0])
        analyse(agent, **options, game=game, mode=mode, env=env, into=into, device=device)
    contents = gather(subject, Request(levels, max_steps, seed, replay, device, home, groups, behaviours))
    viewer = viewer_data(contents)
    outputs.write_bytes(path.name, render(contents, viewer).encode(errors="replace"))
    names = tuple(analysis.name for analysis in contents.analyses)
    frames = sum(map(len, contents.walk.steps))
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


COMMAND = Command(
    write_report,
    None,
    {
        "--out": Option("the page"),
        "--level": Option("levels to play (default: four telling ones)", whole, nargs="+", dest="levels"),
        "--replay": Option("find training frames by training again from the tape", const=True),
        "--analyses": Option("the folder of saved analyses (default: where commands save them)"),
        "--retrained": Option("runs that were trained otherwise, to set beside the agent", nargs="+", metavar="RUN"),
        "--complete": Option("first run the analyses that are missing", const=True),
    },
)
