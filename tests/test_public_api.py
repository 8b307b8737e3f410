"""`stored/api.txt` lists what has been released. Add to it with each release, and never change a line.

A line is a name with its arguments (`*` marks one that is passed by keyword), or `$`, a command and its options.
"""

import inspect
import pkgutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

RELEASED = [line.split() for line in (Path(__file__).parent / "stored" / "api.txt").read_text().splitlines()]
PACKAGES = ["", ".nn", ".envs", ".ppo", ".eigen", ".probes", ".dual", ".compare", ".viz", ".examples"]
PACKAGES += [".analyses", ".callbacks", ".report"]


def breaks(function, arguments):
    """The ways in which a call that was valid with these arguments would now fail or mean something else."""
    now = {p.name: p for p in inspect.signature(function).parameters.values() if p.name != "self"}
    before = {word.lstrip("*").partition("=")[0]: word for word in arguments}
    by_place = [name for name, word in before.items() if not word.startswith("*")]
    if by_place != [name for name, p in now.items() if p.kind == p.POSITIONAL_OR_KEYWORD][: len(by_place)]:
        yield "the order"
    yield from before.keys() - now.keys()
    for name, parameter in now.items():
        default = before.get(name, "=...").partition("=")[2]
        required = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
        if default and (required or default not in ("...", repr(parameter.default).replace(" ", ""))):
            yield name


def is_documented(thing):
    """A dataclass or a named tuple without a docstring is given its own signature as one."""
    if inspect.isclass(thing) and (thing.__doc__ or "").startswith(f"{thing.__name__}("):
        return False
    return bool(thing.__doc__)


def test_every_released_name_keeps_its_arguments_and_their_defaults():
    for name, *arguments in (words for words in RELEASED if words[0] != "$"):
        module, _, attribute = name.partition(":")
        assert attribute.partition(".")[0] in import_module(module).__all__, name
        found = pkgutil.resolve_name(name)
        assert not arguments or not list(breaks(found, arguments)), name


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, new=0, *, c=2: 0, []),
        (lambda b, a, *, c=2: 0, ["the order", "b"]),
        (lambda a, b=3, *, d: 0, ["c", "b", "d"]),
    ],
)
def test_a_break_is_noticed(function, broken):
    assert list(breaks(function, ["a", "b=1", "*c=2"])) == broken


@pytest.mark.parametrize("words", [words[1:] for words in RELEASED if words[0] == "$"], ids=lambda words: words[0])
def test_every_released_option_is_still_offered(cli, words):
    with pytest.raises(SystemExit):
        cli.run(words[0], "--help")
    offered = cli.capsys.readouterr().out.replace("[", " ").replace(",", " ").split()
    assert set(words[1:]) <= set(offered)


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_is_documented(package):
    module = import_module(f"bimpala{package}")
    assert [name for name in module.__all__ if not is_documented(getattr(module, name))] == []


def test_a_docstring_that_python_made_up_does_not_count():
    class Pair(NamedTuple):
        first: int

    @dataclass
    class Bare:
        size: int

    @dataclass
    class Described:
        """Described (by hand)."""

    assert [is_documented(each) for each in (Pair, Bare, Described, lambda: 0)] == [False, False, True, False]


@pytest.mark.usefixtures("blank_figures")
def test_a_saved_config_names_only_public_classes(train):
    """Otherwise moving a class between files would break the runs that users have stored."""
    run = train("--total_steps=64", "--held_out.levels=1", "--spectra.every=9")
    lines = (run / "config.yaml").read_text().splitlines()
    paths = [yaml.safe_load(line)["class_path"] for line in lines if "class_path: bimpala" in line]
    assert len(paths) == 8
    for module, name in (path.rsplit(".", 1) for path in paths):
        assert module.removeprefix("bimpala") in PACKAGES and name in import_module(module).__all__
