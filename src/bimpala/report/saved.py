"""Saved analyses: those that belong to these weights, and the commands for the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bimpala import eigen
from bimpala.analyses.commands.ablate import Ablated
from bimpala.analyses.numbers import Finding
from bimpala.analyses.results import Analysis, load
from bimpala.analyses.subject import Subject, saved_in
from bimpala.display import Table
from bimpala.eigen.layers import last_gate
from bimpala.errors import InputError, first_line
from bimpala.nn import GatedConv2d
from bimpala.viz.png import panels

MAX_BYTES = 50_000_000  # of all the pictures of saved analyses in one page


@dataclass(frozen=True)
class Card:
    """A saved analysis in the page. `name` is its folder's, and `kind` the command, with an ablation's basis."""

    name: str
    kind: str
    analysis: Analysis
    finding: Finding
    summary: list[Table | str]
    pictures: dict[str, bytes]


def read_cards(home: Path, subject: Subject) -> tuple[list[Card], dict[str, str]]:
    """The analyses of these weights in this environment, and for each of the others, why it is left out."""
    cards, skipped, room = [], {}, MAX_BYTES
    for folder in saved_in(home):
        try:
            analysis = load(folder)
            if (finding := analysis.numbers.finding()) is None:
                continue
            if analysis["weights"] != subject.weights:
                raise InputError("it was made from other weights")
            if analysis.data.get("environment") not in (None, subject.task):
                raise InputError(f"it was made in {analysis['environment']}")
            if (size := sum(file.stat().st_size for file in analysis.pictures.values())) > room:
                raise InputError(f"a page holds at most {MAX_BYTES:,} bytes of saved analyses")
            pictures = {name: file.read_bytes() for name, file in analysis.pictures.items()}
            for content in pictures.values():
                panels(content)  # refuses damaged notes
            kind = f"ablate {analysis.numbers.basis}" if isinstance(analysis.numbers, Ablated) else analysis.command
            cards.append(
                Card(folder.resolve().name, kind, analysis, finding, list(analysis.numbers.summary()), pictures)
            )
            room -= size
        except InputError as error:
            skipped[folder.name] = str(error)
        except (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError, StopIteration) as error:
            skipped[folder.name] = f"it is damaged ({type(error).__name__}: {first_line(error)})"
    return cards, skipped


def missing(subject: Subject, cards: Sequence[Card]) -> dict[str, dict[str, Any]]:
    """The options of each kind of analysis that applies to this agent and is not there."""
    agent, bilinear = subject.agent, bool(last_gate(subject.agent))
    maze, gates = agent.origin.game in ("maze", "heist"), [*map(agent.get_submodule, eigen.bilinear_sites(agent))]
    taped = bool(subject.run and subject.run.tape().is_dir())
    wanted: dict[str, tuple[bool, dict[str, Any]]] = {
        "attribute": (
            taped and bool(maze and agent.origin.task.init_args.get("corner_share")),
            {"behaviour": "corner"},
        ),
        "probe": (maze, {}),
        "decompose": (bilinear, {"action": "up" if agent.origin.game else 0, "centred": True}),
        "ablate actions": (bilinear, {"basis": "actions"}),
        "ablate channels": (any(isinstance(gate, GatedConv2d) for gate in gates), {"basis": "channels"}),
        "explain": (maze and bool(gates), {}),
    }
    there = {card.kind for card in cards}
    return {kind: options for kind, (applies, options) in wanted.items() if applies and kind not in there}
