"""A command writes only its own files."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from bimpala import InputError, analyses
from bimpala.analyses.old_commands import ANALYSES
from bimpala.analyses.outputs import LEDGER, Outputs
from bimpala.viz.png import Picture, png

STORED = Path(__file__).parents[1] / "stored" / "analyses"
#: Each command's options, the function that does its long work, and its files.
COMMANDS = {
    "evaluate": ("--levels 1 --max_steps 1", "envs.evaluate", "result.json"),
    "attribute": ("--top 1", "dual.attribute", "result.json frames.png timeline.png"),
    "decompose": ("--action up", "eigen.decompose", "result.json filters.png spectrum.safetensors"),
    "ablate": ("--levels 1", "eigen.ablate", "result.json ablation.png"),
    "probe": ("--sites fc", "probes.Concept.examples", "result.json scores.png probes/fc.safetensors probes"),
    "explain": ("", "probes.Concept.contrasts", "result.json policy.png probe.safetensors"),
    "compare": ("", "analyses.commands.compare.compare_runs", "result.json curves.png"),
}
QUICK_PROBE = ("--pairs", 20, "--sites", "fc", "--out", "o")

pytestmark = pytest.mark.usefixtures("cli")


@pytest.fixture(autouse=True)
def blank_figures(monkeypatch):
    blank = png(Picture(figsize=(0.5, 0.5)))
    monkeypatch.setattr("bimpala.viz.png.png", lambda _: blank)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def mine(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    return Path(name)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_in_the_way_is_refused_before_the_work(cli, small_run, monkeypatch, command):
    options, work, names = COMMANDS[command]
    ANALYSES[command].load()
    monkeypatch.setattr(f"bimpala.{work}", lambda *_, **__: pytest.fail("the work began"))
    for i, name in enumerate(names.split()):
        file = mine(f"o{i}/{name}")
        assert str(file) in cli.refusal(command, small_run, *options.split(), "--out", f"o{i}")
        assert contents(f"o{i}") == {file: b"mine"}


def test_an_input_is_never_replaced_even_if_the_command_made_it(small_run):
    analyses.attribute(small_run, top=1, out="o")
    before = contents("o")
    for images in (["o/frames.png"], ["o/frames.png", "o/../o/frames.png"]):  # two draw to other names, and clear this
        with pytest.raises(InputError, match=r"reads o/frames\.png"):
            analyses.attribute(small_run, image=images, top=1, out="o")
    assert contents("o") == before


def test_running_again_replaces_its_own_files_and_no_others(small_run, frames):
    analyses.attribute(small_run, level=[1, 2], top=1, out="o", table="o/first.csv")
    Image.fromarray(frames[0].numpy()).save("o/levels.png")
    again = analyses.attribute(small_run, image="o/levels.png", top=1, out="o", table="o/second.csv")
    names = {file.name for file in contents("o")} - {LEDGER}
    assert names == {"result.json", "frames.png", "timeline.png", "levels.png", "kinds.png", "first.csv", "second.csv"}
    assert list(again.pictures) == ["frames", "kinds", "timeline"]


def test_a_table_replaces_only_an_unchanged_table_of_its_own(cli, small_run):
    ask = ("attribute", small_run, "--top", 1, "--out", "o", "--table")
    assert "no record of making it: move it, or choose another --table" in cli.refusal(*ask, mine("notes.csv"))
    cli.text(*ask, "t.csv")
    cli.text(*ask, "t.csv", "--by", "sample")
    assert Path("t.csv").read_text().startswith("sample,")
    assert "has changed since" in cli.refusal(*ask, mine("t.csv"))
    Path("t.csv").rename("kept.csv")
    cli.text(*ask, "t.csv")
    assert Path("notes.csv").read_text() == Path("kept.csv").read_text() == "mine"


def test_one_command_does_not_replace_anothers_result(cli, small_run):
    cli.text("evaluate", small_run, "--levels", 1, "--max_steps", 1, "--out", "o")
    assert "which `evaluate` made" in cli.refusal("probe", small_run, *QUICK_PROBE)


def test_a_folder_from_before_the_ledger_is_still_its_commands(cli, small_run):
    shutil.copytree(STORED / "named" / "probe", "o")
    own = mine("o/probes/stem.safetensors")
    assert "result.json" in cli.refusal("evaluate", small_run, "--out", "o")
    cli.text("probe", small_run, "--pairs", 20, "--sites", "logits", "--out", "o")
    assert sorted(file.name for file in Path("o/probes").iterdir()) == ["logits.safetensors", own.name]
    assert own.read_text() == "mine" and len(list(Path("o/tensorboard").iterdir())) == 1


def test_explain_leaves_the_probe_that_it_reads_in_place(cli, small_run):
    ask = ("explain", small_run, "--remove", 1, "--levels", 2, "--max_steps", 1, "--out", "o")
    cli.text(*ask, "--pairs", 20, "--site", "fc")
    before = Path("o/probe.safetensors").stat()
    cli.text(*ask, "--probe", "o/probe.safetensors")
    assert Path("o/probe.safetensors").stat().st_mtime_ns == before.st_mtime_ns


def test_a_report_replaces_only_a_report(cli, small_run, monkeypatch):
    def ask(name):
        return "report", small_run / "agent.safetensors", "--level", 0, "--max_steps", 1, "--out", name

    monkeypatch.setattr("bimpala.report.examination.LEVELS", 2)
    monkeypatch.setattr("bimpala.report.rendering.png", lambda _: png(Picture(figsize=(0.5, 0.5))))
    assert "no record of making it" in cli.refusal(*ask(mine("index.html")))
    cli.text(*ask("page.html"))
    Path(LEDGER).unlink()  # as earlier releases left it
    cli.text(*ask("page.html"))
    Path("page.html").write_text(Path("page.html").read_text() + "my notes")
    assert "has changed since" in cli.refusal(*ask("page.html"))


def test_a_file_that_appears_during_the_work_or_a_link_is_spared():
    outputs = Outputs(Path("o"), "test")
    outputs.check(["a"])
    mine("o/a")
    Path("o/link").symlink_to("nowhere")
    for name in ("a", "link"):
        with pytest.raises(InputError, match="no record"):
            outputs.write_bytes(name, b"new")
    assert sorted(file.name for file in Path("o").iterdir()) == ["a", "link"] and Path("o/a").read_text() == "mine"


def test_an_interrupted_write_leaves_a_folder_that_can_be_written_again(monkeypatch):
    outputs = Outputs(Path("o"), "test")
    outputs.write_bytes("a", b"first")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda *_: 1 / 0)
        outputs.write_bytes("a", b"second")
    assert Path("o/a").read_bytes() == b"first"
    outputs.write_bytes("a", b"third")
    assert outputs.own() == ["a"]


def test_a_ledger_reaches_nothing_outside_its_folder():
    Outputs(Path(), "test").write_bytes("a", b"kept")
    Path("o").mkdir()
    Path("o", LEDGER).write_text("damaged\n" + Path(LEDGER).read_text().replace('"a"', '"../a"'))
    Outputs(Path("o"), "test").clear()
    assert Path("a").exists()
