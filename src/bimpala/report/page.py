"""The command `report`: one HTML file that holds its own pictures, data, style and script."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bimpala.analyses import catalogue
from bimpala.analyses.subject import Source, Subject
from bimpala.display import Parts, Shown
from bimpala.errors import InputError
from bimpala.report.contents import Request, gather
from bimpala.report.rendering import render
from bimpala.report.retraining import compared_behaviour, read_groups
from bimpala.report.saved import missing, read_cards
from bimpala.report.saving import check_place, save_page
from bimpala.report.viewer import viewer_data
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.plain import plain


@dataclass(frozen=True)
class Report(Shown):
    """A page that was written.

    Attributes:
        frames: The steps of play in its viewer.
        analyses: The folders of the saved analyses that it shows.
        missing: The commands that would add the rest.
        skipped: What was found but left out, and why.
        moved: If another page was at `path`, where that is now.
    """

    path: Path
    frames: int
    training_frames: int
    analyses: tuple[str, ...]
    missing: tuple[str, ...]
    skipped: dict[str, str]
    moved: Path | None = None

    @property
    def data(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return plain(self) | {"bytes": self.path.stat().st_size}

    def summary(self) -> Parts:
        yield from (f"Left out {name}: {reason}." for name, reason in self.skipped.items())
        if self.missing:
            yield "Not in the page yet (--complete runs them all):"
            yield from (f"  {line}" for line in self.missing)
        if self.moved:
            yield f"The other page that was in {self.path} is now {self.moved}."
        training = f", {self.training_frames:,} training frames" if self.training_frames else ""
        counts = f"{self.frames:,} steps of play{training}, saved analyses: {len(self.analyses)}"
        yield f"Wrote {self.path} ({self.path.stat().st_size / 1e6:.1f} MB): {counts}."


def report(agent: Source, *, level: Sequence[int] | None = None, **options: Any) -> Report:
    """Write one HTML page that explains an agent: how it plays and why, how it learnt, and its saved analyses.

    Args:
        agent: A bundled name such as maze, a run folder, a checkpoint, an agent file or a state dict.
        level: The levels that the viewer shows, at most 32. By default four telling ones, with failures among them.
        options: The other arguments of `write_report`.
    """
    return write_report(agent, levels=level, **options)


def write_report(
    agent: Source,
    out: PathLike = "report.html",
    *,
    levels: Sequence[int] | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    replay: bool | None = None,
    analyses: PathLike | None = None,
    complete: bool = False,
    retrained: Sequence[PathLike] = (),
    behaviour: Any = None,
    **options: Any,
) -> Report:
    """Write one HTML page that explains an agent: how it plays and why, how it learnt, and its saved analyses.

    Args:
        agent: Anything that `load` takes, or a network. A run folder adds its learning curves and training frames.
        out: The page. An earlier one of the same agent and options is brought up to date, and any other is renamed.
        levels: The levels that the viewer shows, at most 32. By default four telling ones, with failures among them.
        max_steps: The steps that each level is allowed. By default as in `evaluate`, and of a long episode the
            viewer then has the first 64 and the last 32.
        seed: For sampling the actions.
        replay: Find the training frames by training again from the tape, which takes about as long as the run's
            updates did. By default they come from the run's records, and are left out if those do not reach back
            to its start. False takes them from such records all the same.
        analyses: The folder of the saved analyses to show. By default, where the commands save them.
        complete: First run and save each analysis that is missing, at its default size.
        retrained: Up to 32 runs that were trained otherwise, to set beside the agent. Those that differ only in their
            seed are averaged.
        behaviour: Also compare the retrained runs on this, as named for `evaluate`. In the maze, corner by default.
        options: How to load the agent: `at`, `game`, `mode`, `env`, `into` and `device`, as for `Subject.open`.
    """
    runs = [retrained] if isinstance(retrained, str | os.PathLike) else retrained
    if behaviour is not None and not runs:
        raise InputError("--behaviour goes only with --retrained")
    if analyses is not None and complete:
        raise InputError("give either --analyses or --complete")
    if analyses is not None and not as_path(analyses).is_dir():
        raise InputError(f"there is no folder of analyses at {analyses}")
    subject = Subject.open(agent, **options)
    path = as_path(out)
    check_place(path)
    request = Request(
        levels=None if levels is None else [int(level) for level in levels],
        max_steps=max_steps,
        seed=seed,
        replay=replay,
        device=options.get("device"),
        home=subject.home if analyses is None else as_path(analyses),
        groups=read_groups(subject, runs, options.get("into")) if runs else [],
        behaviours=compared_behaviour(subject, behaviour) if runs else {},
    )
    request.check(subject)
    if complete:
        _run_missing(agent, subject, options)

    contents = gather(subject, request)
    viewer = viewer_data(contents)
    moved = save_page(path, render(contents, viewer), subject.about | request.settings())
    return Report(
        path=path,
        frames=sum(map(len, contents.walk.steps)),
        training_frames=len(viewer["samples"]),
        analyses=tuple(card.name for card in contents.cards),
        missing=tuple(contents.missing.values()),
        skipped=contents.skipped,
        moved=moved,
    )


def _run_missing(agent: Source, subject: Subject, loading: dict[str, Any]) -> None:
    cards, _ = read_cards(subject.home, subject)
    for kind, settings in missing(subject, cards).items():
        print(f"Running {kind}", file=sys.stderr)
        catalogue.function(kind.split()[0])(agent, **settings, **loading)
