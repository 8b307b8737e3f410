"""One pass backward through a history, which feeds every step to every question."""

import io
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from bimpala.display.progress import progress
from bimpala.dual.core.history import History, Settled, Step
from bimpala.dual.core.questions import Values
from bimpala.dual.core.scoring import Scorer
from bimpala.dual.credit import Credit
from bimpala.dual.replay.history import ReplayedStep
from bimpala.dual.spool import Chunk, Spool
from bimpala.dual.totals import Totals
from bimpala.storage.files import write_bytes


@dataclass
class Tally:
    """All that a pass gathers for one question. `measured` has its values at the history's edges, last first."""

    scorer: Scorer
    totals: Totals
    credit: Credit
    spool: Spool = field(default_factory=Spool)
    measured: list[Values] = field(default_factory=list)

    def take(self, step: Step | Settled) -> None:
        if isinstance(step, Settled):
            self.totals.settle(step.above)
            return
        self.scorer.differentiable = self.credit.refusal is None
        found = list(self.scorer.take(step))
        for scores in found:
            self.totals.add(step.number, scores)
        if isinstance(step, ReplayedStep):
            self.credit.take(step, found)

    def take_chunks(self) -> list[Chunk]:
        """The rows that have become final since the last call."""
        return self.totals.take_chunks() + self.credit.take_chunks()

    def store(self, chunk: Chunk) -> None:
        (self.spool if "score" in chunk else self.credit.spool).append(chunk)

    def state(self) -> dict[str, Any]:
        parts = {"scorer": self.scorer.state(), "totals": self.totals.state(), "credit": self.credit.state()}
        return parts | {"measured": self.measured}

    def restore(self, state: dict[str, Any]) -> None:
        self.scorer.restore(state["scorer"])
        self.totals.restore(state["totals"])
        self.credit.restore(state["credit"])
        self.measured = state["measured"]


class Progress:
    """A replay's progress: a folder with the rows of each finished segment, and the state after the latest.

    Every file is written whole, and equal replays write equal files, so two of them may share the folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, segment: int, history: History, tallies: Sequence[Tally], chunks: list[list[Chunk]]) -> None:
        rows = [[{name: torch.tensor(x) for name, x in chunk.items()} for chunk in own] for own in chunks]
        state = {"segment": segment, "drift": history.drift, "tallies": [tally.state() for tally in tallies]}
        with suppress(OSError):  # in a read-only folder the replay goes on without
            self._write(f"rows-{segment}.pt", rows)
            self._write("state.pt", state)

    def restore(self, history: History, tallies: Sequence[Tally]) -> int:
        """Take up what was saved, and return how many segments are left."""
        segments = len(history.edges) - 1
        if not (self._folder / "state.pt").is_file():
            return segments
        state = self._read("state.pt")
        names = [f"rows-{segment}.pt" for segment in reversed(range(state["segment"], segments))]
        if not all((self._folder / name).is_file() for name in names):
            return segments
        for name in names:
            for tally, chunks in zip(tallies, self._read(name), strict=True):
                for chunk in chunks:
                    tally.store({column: x.numpy() for column, x in chunk.items()})
        for tally, own in zip(tallies, state["tallies"], strict=True):
            tally.restore(own)
        history.drift = state["drift"]
        return state["segment"]

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, name: str, contents: Any) -> None:
        buffer = io.BytesIO()
        torch.save(contents, buffer)
        write_bytes(self._folder / name, buffer.getvalue())

    def _read(self, name: str) -> Any:
        return torch.load(self._folder / name, "cpu", weights_only=True)


def scan(history: History, tallies: Sequence[Tally], kept: Progress | None) -> None:
    """Fill the tallies. With `kept`, an interrupted pass goes on after its last finished segment."""
    edges = history.edges
    left = len(edges) - 1
    _measure(history, left, tallies)
    if kept:
        left = kept.restore(history, tallies)
    counts = {"total": edges[-1] - edges[0], "initial": edges[-1] - edges[left]}
    with progress(None, "replaying" if kept else "scoring", unit="step", smoothing=0, **counts) as bar:
        for segment in reversed(range(left)):
            for step in history.backward(segment):
                for tally in tallies:
                    tally.take(step)
                if isinstance(step, Step):
                    bar.update()
            _measure(history, segment, tallies)
            chunks = [tally.take_chunks() for tally in tallies]
            for tally, own in zip(tallies, chunks, strict=True):
                for chunk in own:
                    tally.store(chunk)
            if kept and segment:
                kept.save(segment, history, tallies, chunks)
    if kept:
        kept.remove()


def _measure(history: History, edge: int, tallies: Sequence[Tally]) -> None:
    weights = history.weights(edge)
    for tally in tallies:
        tally.measured.append(tally.scorer.question.value(weights))
