"""Which saved analyses go into the page."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from pages import macros, words_of

from bimpala.analyses.subject import Subject
from bimpala.report import saved
from bimpala.report.saved import missing, read_cards

STORED = Path(__file__).parents[1] / "stored" / "analyses"


def stored_analyses():
    """Those of every format that the page has a section for."""
    shown = ("probe", "decompose", "ablate", "explain", "behaviour")
    return [file.parent for file in sorted(STORED.glob("*/*/result.json")) if file.parent.name in shown]


@pytest.mark.parametrize("folder", stored_analyses(), ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_an_analysis_of_any_release_is_shown_with_all_that_it_prints(folder, maze):
    data = json.loads((folder / "result.json").read_text())
    subject = replace(Subject.open(maze), weights=data["weights"])
    if data.get("environment"):
        subject = replace(subject, given_env=type("Env", (), {"title": data["environment"]}))
    (card,), skipped = read_cards(folder, subject)
    text = words_of(macros("parts.html").analyses([card]))
    cells = [str(cell) for part in card.summary if not isinstance(part, str) for row in part.rows for cell in row]
    assert not skipped and cells and all(" ".join(cell.split()) in text for cell in cells)


@pytest.mark.usefixtures("blank_figures")
def test_what_the_commands_save_is_shown_unless_it_is_of_other_weights_or_damaged(cli, small_run, monkeypatch):
    agent = shutil.copy(small_run / "agent.safetensors", "mine.safetensors")
    play = ("--levels", 2, "--max_steps", 3)
    cli.text("ablate", agent, "--basis", "actions", "--keep", 1, *play)
    cli.text("decompose", agent, "--action", "up", "--levels", 1, "--top", 1)
    cli.text("explain", agent, "--pairs", 20, "--site", "stage2.block1", "--remove", 1, *play)
    cli.text("probe", agent, "--pairs", 20, "--sites", "fc")
    subject = Subject.open(agent)
    cards, skipped = read_cards(subject.home, subject)
    assert skipped == {} and list(missing(subject, cards)) == ["ablate channels"]
    for card in cards:
        files = list((subject.home / card.name).glob("*.png"))
        assert macros("parts.html").analyses([card]).count("<figure") == len(files) > 0

    of_others, skipped = read_cards(subject.home, Subject.open(small_run, at=0))
    assert of_others == [] and ["other weights" in reason for reason in skipped.values()] == [True] * 4

    files = {card.command: subject.home / card.name / "result.json" for card in cards}
    for command, change in (("probe", {"format": 99}), ("explain", {"interventions": [3]})):
        files[command].write_text(json.dumps(json.loads(files[command].read_text()) | change))
    files["ablate"].write_text("{")
    (card,), skipped = read_cards(subject.home, subject)
    assert card.command == "decompose" and "upgrade" in skipped.pop(files["probe"].parent.name)
    assert ["damaged" in reason for reason in skipped.values()] == [True] * 2

    monkeypatch.setattr(saved, "MAX_BYTES", 1000)
    assert "1,000 bytes" in read_cards(subject.home, subject)[1][card.name]
