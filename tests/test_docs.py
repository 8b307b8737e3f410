"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from training import ROOT, TINY, events

import bimpala

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(?:# (\w+\.(?:py|yaml))\n)?(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, cli, quickstart_run, tmp_path, monkeypatch):
    """A block that begins with a file's name adds to that file. Commands that train from such a file are run."""
    shutil.copytree(quickstart_run, "logs/quickstart/version_0")
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "__main__"}
    for language, file, code in BLOCK.findall(page.read_text()):
        if file:
            with Path(file).open("a") as output:
                output.write(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif code.startswith("PYTHONPATH=. bimpala"):
            cli.text(*shlex.split(code)[2:])
    if page.name == "extending.md":
        del sys.modules["mine"]
        assert len(events("logs/lamp").Scalars("charts/weight_norm")) == 2
        few = [option for option in TINY if not option.startswith(("--config", "--model"))]
        cli.text("fit", "--config=further.yaml", *few, "--total_steps=64", "--data.passes=1", "--run_dir=further")
        assert bimpala.load("further", step=0).fc.left.weight.equal(bimpala.load("maze").fc.left.weight)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
