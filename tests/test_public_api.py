from importlib import import_module

import pytest
import yaml

PACKAGES = ["", ".nn", ".envs", ".ppo", ".eigen", ".probes", ".dual", ".compare", ".viz", ".examples"]


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_exists_and_every_class_and_function_is_documented(package):
    module = import_module(f"bimpala{package}")
    for name in module.__all__:
        assert getattr(module, name).__doc__, name


def test_a_saved_config_names_only_public_classes(train):
    """Otherwise moving a class between files would break the runs that users have stored."""
    run = train("--total_steps=64", "--held_out.levels=1", "--spectra.every=9")
    lines = (run / "config.yaml").read_text().splitlines()
    paths = [yaml.safe_load(line)["class_path"] for line in lines if "class_path: bimpala" in line]
    assert len(paths) == 8
    for module, name in (path.rsplit(".", 1) for path in paths):
        assert module.removeprefix("bimpala") in PACKAGES and name in import_module(module).__all__
