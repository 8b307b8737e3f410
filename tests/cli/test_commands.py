"""A command is one file and one entry."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from training import ROOT

import bimpala
from bimpala import analyses
from bimpala.analyses.old_commands import ANALYSES, Command, Entry
from bimpala.analyses.options import SHARED
from bimpala.cli.arguments import parser_for

COMMANDS = sys.modules["bimpala.cli.main"].COMMANDS


def test_the_command_in_the_architecture_page_works(cli, maze, monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text()
    Path("weighing.py").write_text(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    entry = Entry(*re.search(r'"weigh": Entry\("(.*?)", "(.*?)"\)', page).groups())
    monkeypatch.setattr(analyses, "__path__", [*analyses.__path__, str(Path.cwd())])
    for table in (ANALYSES, COMMANDS):
        monkeypatch.setitem(table, "weigh", entry)

    norms = cli.json("weigh", "maze", "--top", 2)["norms"]
    assert len(norms) == 2 and max(norms.values()) == max(weight.norm().item() for weight in maze.parameters())
    assert "Saved in analyses/maze/weigh: norms.png, result.json" in cli.text("weigh", "maze", "--top", 2)
    assert analyses.load("analyses/maze/weigh").table()["norm"].tolist() == list(norms.values())
    assert "between 1 and 1,000" in cli.refusal("weigh", "maze", "--top", 0)
    del sys.modules["bimpala.analyses.weighing"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_agrees_with_its_entry_and_repeats_no_shared_option(name):
    command = COMMANDS[name].load()
    if name in ANALYSES:
        assert name == command.numbers.COMMAND and getattr(analyses, name) is command.function
    assert not [flag for flag, option in command.options.items() if SHARED.get(flag) == option]
    assert set(command.options) <= set(parser_for(name, command)._option_string_actions) | {"runs"}


def test_an_argument_without_an_option_is_an_error():
    with pytest.raises(LookupError, match="takes `colour`"):
        parser_for("paint", Command(lambda colour: "Paint.", None))


def test_help_and_completion_import_nothing_slow():
    code = (
        "import atexit, sys, bimpala.cli\n"
        "assert 'evaluate' in dir(bimpala.analyses) and 'plot_curves' in dir(bimpala.viz)\n"
        "atexit.register(lambda: print('slow:', sorted({'torch', 'numpy', 'matplotlib'} & set(sys.modules))))\n"
        "bimpala.cli.main(['--help'])"
    )
    text = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(name in text for name in ("fit", *COMMANDS)) and text.endswith("slow: []\n")


@pytest.mark.parametrize("package", [bimpala, analyses, bimpala.nn, bimpala.report, bimpala.viz])
def test_dir_lists_the_public_names_of_a_lazy_package(package):
    assert set(package.__all__) <= set(dir(package)) and "exports" not in dir(package)
