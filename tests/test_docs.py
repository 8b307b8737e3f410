"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from training import ROOT, TINY, events

import bimpala

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(?:# (\w+\.(?:py|yaml))\n)?(.*?)^```", re.DOTALL | re.MULTILINE)


def has_examples(page):
    return any(language == "python" for language, _, _ in BLOCK.findall(page.read_text()))


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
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
    if page.name == "gymnasium.md":
        assert bimpala.Run("logs/stacked").env.shape == (2, 7, 7, 3)
    if page.name == "extending.md":
        del sys.modules["mine"], sys.modules["theirs"]
        assert len(events("logs/lamp").Scalars("charts/weight_norm")) == 2
        few = [option for option in TINY if not option.startswith(("--config", "--model"))]
        cli.text("fit", "--config=further.yaml", *few, "--total_steps=64", "--data.passes=1", "--run_dir=further")
        assert bimpala.load("further", step=0).fc.left.weight.equal(bimpala.load("maze").fc.left.weight)


FEW = ["--levels=2", "--max_steps=2"]
SMALL_SIZES = {
    "attribute": ["--top=1"],
    "report": ["--level=1", "--max_steps=2"],
    "evaluate": FEW,
    "decompose": ["--levels=1", "--top=1"],
    "ablate": [*FEW, "--keep=1"],
    "probe": ["--pairs=20", "--sites=fc"],
    "explain": [*FEW, "--pairs=20", "--site=stage2.block1", "--remove=1"],
    "diagnose": ["--levels=20", "--max_steps=2"],
    "compare": [],
    "sweep": ["--jobs=0", "--seeds=1", "--set", "total_steps=1024", "held_out.levels=2", "held_out.max_steps=2"],
    "circuit": ["--nodes=2"],
}
SMALL_PPO = ["--total_steps=64", "--data.num_envs=8", "--data.rollout_steps=8", "--data.minibatch_size=32"]
SMALL_PPO += ["--data.passes=1", "--data.workers=0", "--trainer.accelerator=cpu", "--data.max_episode_steps=4"]
SMALL_PPO += ["--held_out=null", "--attention_maps=null", "--spectra=null"]
TESTED_ELSEWHERE = {
    "bimpala fit --config quickstart --config wandb.yaml",  # which needs an extra: test_loggers.py
    "bimpala report maze --complete",  # which cannot be made small: test_report_command.py
    "bimpala report logs/rare --retrained logs/cured",  # whose runs the tutorial's commands make
}


def small_sizes(command, *words):
    """The options that make a command quick. They go last, where they win."""
    if command == "evaluate" and "--level" in words:
        return ["--max_steps=2"]
    if "--trial" in words:
        return [*SMALL_SIZES[command], "--seeds=1", "--jobs=0"]
    if command != "fit":
        return SMALL_SIZES[command] + (["--steps", 0, 64] if "--steps" in words else [])
    if "--resume" in words:
        return []
    if "circles" in words:
        return ["--trainer.max_epochs=1"]
    if any("probe_cheese" in word for word in words):
        return ["--trainer.max_epochs=1", "--data.pairs=20"]
    return SMALL_PPO


def commands(page):
    """A page's `bimpala` and `python -c` commands, as words."""
    blocks = [code for language, _, code in BLOCK.findall(page.read_text()) if language in ("sh", "bash")]
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    lines = [line.replace("python scripts/fit.py", "bimpala fit") for line in lines]
    found = [shlex.split(line, comments=True) for line in lines if line.startswith(("bimpala ", "python -c "))]
    return [words for words in found if " ".join(words) not in TESTED_ELSEWHERE]


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures", "few_corner_frames")
@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_run_at_small_sizes(page, cli, quickstart_run, monkeypatch):
    monkeypatch.syspath_prepend(cli.folder)
    shutil.copytree(quickstart_run, "logs/quickstart/version_0")
    for language, file, code in BLOCK.findall(page.read_text()):
        if file and (language == "yaml" or page.name == "reward_bug.md"):
            Path(file).write_text(code)
    np.save("probe.npy", np.ones(32))
    for program, *words in commands(page):
        if program == "python":
            exec(words[1])
        else:
            expanded = [each for word in words for each in (sorted(Path().glob(word)) if "*" in word else [word])]
            assert cli.text(*expanded, *small_sizes(*words))
    made = {"README.md": "report.html", "misgeneralisation.md": "logs/cured/agent.safetensors"}
    if page.name in made:
        assert Path(made[page.name]).exists()


def test_no_block_of_code_is_passed_over_for_its_language():
    pages = [page for page in PAGES if page.name != "architecture.md"]  # its `py` block is a file of the package
    languages = {language for page in pages for language, _, _ in BLOCK.findall(page.read_text())}
    assert {"python", "sh"} <= languages and not languages & {"py", "python3", "pycon", "shell", "console"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
