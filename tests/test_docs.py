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


@pytest.mark.slow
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
        del sys.modules["mine"], sys.modules["theirs"]
        assert bimpala.Run("logs/grid").curves["charts/held_out_return"][0][-1] == 2048
        assert len(events("logs/lamp").Scalars("charts/weight_norm")) == 2
        few = [option for option in TINY if not option.startswith(("--config", "--model"))]
        cli.text("fit", "--config=further.yaml", *few, "--total_steps=64", "--data.passes=1", "--run_dir=further")
        assert bimpala.load("further", step=0).fc.left.weight.equal(bimpala.load("maze").fc.left.weight)


FEW = ["--levels=2", "--max_steps=2"]
SMALL_SIZES = {
    "fit": ["--total_steps=256", "--data.num_envs=8", "--data.rollout_steps=8", "--data.minibatch_size=32"],
    "attribute": ["--top=1"],
    "report": ["--level=1", "--max_steps=2"],
    "evaluate": FEW,
    "decompose": ["--levels=1", "--top=1"],
    "ablate": [*FEW, "--keep=1"],
    "probe": ["--pairs=20", "--sites=fc"],
    "explain": [*FEW, "--pairs=20", "--site=stage2.block1", "--remove=1"],
}
SMALL_SIZES["fit"] += ["--held_out=null", "--attention_maps=null", "--spectra=null", "--trainer.accelerator=cpu"]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/misgeneralisation.md"])
def test_a_pages_commands_run_at_small_sizes(page, cli, quickstart_run):
    shutil.copytree(quickstart_run, "logs/quickstart/version_0")
    blocks = [code for language, _, code in BLOCK.findall((ROOT / page).read_text()) if language == "sh"]
    commands = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    for program, *words in commands:
        if program == "python":
            exec(words[1])
        elif program == "bimpala":
            assert cli.text(*words, *SMALL_SIZES[words[0]])
    assert Path("report.html" if page == "README.md" else "logs/no-supporting/agent.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
