"""The public names are documented, and stored configs name no others."""

import inspect
import re
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

import pytest
import yaml

PACKAGES = ["", ".nn", ".envs", ".ppo", ".eigen", ".probes", ".dual", ".compare", ".viz", ".examples"]
PACKAGES += [".analyses", ".callbacks", ".report", ".diagnosis"]


def is_documented(thing):
    """A dataclass or a named tuple without a docstring is given its own signature as one."""
    if inspect.isclass(thing) and (thing.__doc__ or "").startswith(f"{thing.__name__}("):
        return False
    return bool(thing.__doc__)


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_is_documented(package):
    module = import_module(f"bimpala{package}")
    assert [name for name in module.__all__ if not is_documented(getattr(module, name))] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_function_describes_each_of_its_arguments(package):
    module = import_module(f"bimpala{package}")
    for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
        lines = re.findall(r"^\s+([\w, *]+):", function.__doc__.partition("Args:")[2], re.MULTILINE)
        described = {name.strip(" *") for line in lines for name in line.split(",")}
        assert inspect.signature(function).parameters.keys() <= described, function.__name__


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
