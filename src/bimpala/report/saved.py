"""Saved analyses: those that belong to these weights, and the commands for the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bimpala import eigen
from bimpala.analyses.analysis import Analysis, load, saved_in
from bimpala.analyses.subject import Subject
from bimpala.display import Table
from bimpala.eigen.layers import last_gate
from bimpala.errors import InputError, first_line
from bimpala.nn import GatedConv2d
from bimpala.results.result import RESULT
from bimpala.viz.png import panels

MAX_BYTES = 50_000_000  # of all the pictures of saved analyses in one page
#: The commands whose results the page shows. Each has its words in a template under `assets/`.
SHOWN = ("diagnose", "attribute", "probe", "decompose", "ablate", "explain")


@dataclass(frozen=True)
class Card:
    """A saved analysis in the page.

    Attributes:
        name: Its folder's.
        settings: All that its JSON holds.
        summary: What its command printed.
    """

    name: str
    command: str
    result: Any
    settings: dict[str, Any]
    summary: list[Table | str]
    pictures: dict[str, bytes]

    @property
    def kind(self) -> str:
        """The command, with an ablation's basis."""
        return f"ablate {self.result.basis}" if self.command == "ablate" else self.command

    @property
    def some_steps(self) -> bool:
        """Whether it is an attribution that leaves out some of training's steps."""
        if self.command != "attribute":
            return False
        covered = self.result[0].coverage
        return bool(covered.first or covered.first_update or covered.last < covered.total)

    @property
    def one_layer(self) -> bool:
        """Whether it is an attribution through one layer alone."""
        return self.command == "attribute" and self.result.site.strip().lower() != "network"

    @property
    def partial(self) -> bool:
        return self.some_steps or self.one_layer


def read_cards(home: Path, subject: Subject) -> tuple[list[Card], dict[str, str]]:
    """The analyses of these weights in this environment, and for each of the others, why it is left out.

    The newest come first, but a partial attribution comes after every whole one.
    """
    cards = []
    skipped = {}
    room = MAX_BYTES
    for folder in sorted(saved_in(home), key=lambda folder: -(folder / RESULT).stat().st_mtime):
        name = folder.resolve().name
        try:
            analysis = load(folder)
            if _is_shown(analysis):
                cards.append(_card(name, analysis, subject, room))
                room -= sum(map(len, cards[-1].pictures.values()))
        except InputError as error:
            skipped[name] = str(error)
        except (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            skipped[name] = f"it is damaged ({type(error).__name__}: {first_line(error)})"
    return sorted(cards, key=lambda card: card.partial), skipped


def missing(subject: Subject, cards: Sequence[Card]) -> dict[str, dict[str, Any]]:
    """The options of each kind of analysis that applies to this agent and is not there."""
    agent = subject.agent
    has_concepts = agent.origin.game in ("maze", "heist")
    gates = [agent.get_submodule(site) for site in eigen.bilinear_sites(agent)]
    taped = subject.run is not None and subject.run.tape().is_dir()

    wanted: dict[str, dict[str, Any]] = {}
    if taped:
        wanted["diagnose"] = {}
    if taped and has_concepts and agent.origin.task.init_args.get("corner_share"):
        wanted["attribute"] = {"behaviour": "corner"}
    if has_concepts:
        wanted["probe"] = {}
    if last_gate(agent):
        wanted["decompose"] = {"action": "up" if agent.origin.game else 0, "centred": True}
        wanted["ablate actions"] = {"basis": "actions"}
    if any(isinstance(gate, GatedConv2d) for gate in gates):
        wanted["ablate channels"] = {"basis": "channels"}
    if has_concepts and gates:
        wanted["explain"] = {}
    there = {card.kind for card in cards if not card.partial}
    return {kind: options for kind, options in wanted.items() if kind not in there}


def _is_shown(analysis: Analysis) -> bool:
    """Of attributions, only those of a behaviour: the viewer has those of single decisions."""
    if analysis.command == "attribute":
        return analysis.result.behaviour is not None
    return analysis.command in SHOWN


def _card(name: str, analysis: Analysis, subject: Subject, room: int) -> Card:
    if analysis["weights"] != subject.weights:
        raise InputError("it was made from other weights")
    if analysis.data.get("environment") not in (None, subject.task):
        raise InputError(f"it was made in {analysis['environment']}")
    if sum(file.stat().st_size for file in analysis.pictures.values()) > room:
        raise InputError(f"a page holds at most {MAX_BYTES:,} bytes of saved analyses")
    pictures = {title: file.read_bytes() for title, file in analysis.pictures.items()}
    for content in pictures.values():
        panels(content)  # refuses a damaged picture
    return Card(name, analysis.command, analysis.result, analysis.data, list(analysis.result.summary()), pictures)
