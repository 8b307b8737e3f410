"""No result replaces another, and no file of a user's is ever replaced."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from bimpala import InputError, analyses
from bimpala.results import Result

#: Each command's options, and the function that does its long work.
COMMANDS = {
    "evaluate": ("--levels 1 --max_steps 1", "analyses.commands.evaluate.evaluate_on"),
    "attribute": ("--top 1", "dual.attribute"),
    "circuit": ("", "eigen.circuit"),
    "decompose": ("--action up", "eigen.decompose"),
    "ablate": ("--levels 1", "eigen.ablate"),
    "probe": ("--sites fc", "probes.Concept.examples"),
    "explain": ("", "probes.fit_probe"),
}

pytestmark = pytest.mark.usefixtures("cli", "blank_figures")


@dataclass(frozen=True)
class Note(Result):
    COMMAND = "note"

    text: str

    def files(self):
        return {"note.txt": lambda path: path.write_text(self.text)}


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def mine(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    return Path(name)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_folder_that_is_in_use_is_refused_before_the_work(cli, small_run, monkeypatch, command):
    options, work = COMMANDS[command]
    getattr(analyses, command)
    monkeypatch.setattr(f"bimpala.{work}", lambda *_, **__: pytest.fail("the work began"))
    file = mine("o/frames.png")
    assert "not empty" in cli.refusal(command, small_run, *options.split(), "--out", "o")
    assert contents("o") == {file: b"mine"}


def test_a_quick_look_keeps_the_full_study(quickstart_run):
    agent = analyses.Subject.open(quickstart_run).agent
    ask = {"basis": "actions", "keep": [1], "max_steps": 1, "control": False}
    study, look, again = (analyses.ablate(agent, levels=levels, **ask) for levels in (3, 2, 3))
    assert study.folder == again.folder != look.folder
    assert [analyses.load(each.folder)["levels"] for each in (study, look)] == [3, 2]


def test_out_takes_the_same_question_again_and_no_other(small_run):
    first = analyses.evaluate(small_run, levels=1, max_steps=1, out="o")
    before = contents("o")
    assert analyses.evaluate(small_run, levels=1, max_steps=1, out="o").folder == first.folder
    with pytest.raises(InputError, match="another `max_steps`"):
        analyses.evaluate(small_run, levels=1, max_steps=2, out="o")
    with pytest.raises(InputError, match="another `command`"):
        analyses.probe(small_run, out="o")
    assert contents("o") == before


def test_another_result_goes_beside_the_first():
    assert [Note(text).save("o").name for text in ("first", "second", "first", "third")] == ["o", "o-2", "o", "o-3"]
    assert Path("o/note.txt").read_text() == "first"


def test_a_users_file_or_link_is_spared():
    mine("a/note.txt")
    Path("b").mkdir()
    Path("b/note.txt").symlink_to("nowhere")
    assert [Note("new").save(folder).name for folder in "ab"] == ["a-2", "b-2"]
    mine("a-2/note.txt")
    assert Note("new").save("a").name == "a-2"
    assert Path("a/note.txt").read_text() == Path("a-2/note.txt").read_text() == "mine"


def test_a_save_that_was_cut_short_is_completed(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "write_text", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        Note("text").save("o")
    assert list(contents("o")) == [Path("o/result.json")]
    assert (Note("text").save("o") / "note.txt").read_text() == "text"


def test_a_table_never_replaces_a_file(cli, small_run):
    assert "choose another --table" in cli.refusal("attribute", small_run, "--table", mine("notes.csv"))
    assert Path("notes.csv").read_text() == "mine"
