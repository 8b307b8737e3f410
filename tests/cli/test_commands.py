"""A command is a typed function with a docstring."""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest
from training import ROOT

import bimpala
from bimpala import InputError, analyses
from bimpala.analyses import catalogue, commands
from bimpala.cli.arguments import parser_for


def test_the_command_in_the_architecture_page_works(cli, maze, monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text()
    folder = shutil.copytree(Path(commands.__file__).parent, Path.cwd() / "commands")
    (folder / "weigh.py").write_text(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.setattr(commands, "__path__", [str(folder)])

    norms = cli.json("weigh", "maze", "--order", 1)["norms"]
    assert norms == pytest.approx({name: weight.abs().sum().item() for name, weight in maze.named_parameters()}, 1e-3)
    (saved,) = Path("analyses/maze").iterdir()
    assert f"Saved in {saved}" in cli.text("weigh", "maze", "--order", 1)
    assert analyses.load(saved).table()["norm"].tolist() == list(norms.values())
    del sys.modules["bimpala.analyses.commands.weigh"]


@pytest.mark.parametrize("name", catalogue.names())
def test_a_command_is_public_and_describes_every_option(name):
    assert getattr(analyses, name) is catalogue.function(name)
    options = parser_for(name, catalogue.function(name))._actions
    assert [each.dest for each in options if not each.help or each.help.startswith(" (default")] == []


def paint(
    wall: str,
    *,
    coats: int = 1,
    size: tuple[int, int] | None = None,
    rooms: int | Sequence[int] | None = None,
    gloss: bool = False,
    dry: bool = True,
    thin: float | bool | None = None,
):
    """Paint 100% of a wall."""


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("", {}),
        ("--coats 2e3 --size 3 4 --rooms 5 9", {"coats": 2000, "size": [3, 4], "rooms": [5, 9]}),
        ("--gloss --no_dry --thin", {"gloss": True, "dry": False, "thin": True}),
        ("--thin 5e-2", {"thin": 0.05}),
    ],
)
def test_annotations_decide_how_an_option_is_typed(words, arguments):
    parsed = parser_for("paint", paint).parse_args(["north", *words.split()])
    assert vars(parsed) == {"wall": "north", "json": False} | arguments


def test_a_fraction_is_no_whole_number():
    with pytest.raises(InputError, match="not a whole number"):
        parser_for("paint", paint).parse_args(["north", "--coats", "1.5"])


def test_help_and_completion_import_nothing_slow():
    code = (
        "import atexit, sys, bimpala.cli\n"
        "assert 'evaluate' in dir(bimpala.analyses) and 'plot_curves' in dir(bimpala.viz)\n"
        "atexit.register(lambda: print('slow:', sorted({'torch', 'numpy', 'matplotlib'} & set(sys.modules))))\n"
        "bimpala.cli.main(['--help'])"
    )
    text = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(name in text for name in ("fit", "report", *catalogue.names())) and text.endswith("slow: []\n")


@pytest.mark.parametrize("package", [bimpala, analyses, bimpala.report, bimpala.viz])
def test_every_name_of_a_lazy_package_can_be_had(package):
    assert all(getattr(package, name) is not None for name in package.__all__)
