"""Gathering all that a report shows."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from bimpala import eigen
from bimpala.compare import Comparison, compare_runs
from bimpala.devices import find_device
from bimpala.dual import Attribution
from bimpala.eigen.survey import moves_and_value
from bimpala.envs import MOVES, ProcGen
from bimpala.envs.maze import Maze
from bimpala.envs.policy_map import PolicyMap, policy_map
from bimpala.envs.procgen import MAX_SEED
from bimpala.errors import InputError, check_range
from bimpala.nn import Agent, load
from bimpala.nn.file import analyses_folder, run_of
from bimpala.report.saved import Analysis, missing, read_analyses
from bimpala.report.walkthrough import Walkthrough, training_frames, walk_through

LEVELS, MAX_STEPS = (1_000_001, 1_000_002, 1_000_003, 1_000_004), 64  # the first is one of the largest easy mazes
MAX_LEVELS, MAX_FRAMES = 32, 2_048


@dataclass(frozen=True)
class Contents:
    """The parts of a report. One that is empty does not apply to this agent, or `skipped` says why it is left out.

    Attributes:
        source: The agent as it was named, which is how the page's commands name it.
        missing: The shell command for each kind of analysis that applies and was not saved.
    """

    source: str
    agent: Agent
    seed: int
    replay: bool
    walk: Walkthrough
    attributions: list[Attribution]
    curves: Comparison | None
    policies: dict[int, PolicyMap]
    spectra: dict[str, eigen.Spectrum]
    analyses: list[Analysis]
    missing: dict[str, str]
    skipped: dict[str, str]


def open_agent(source: str | Path, levels: Sequence[int], max_steps: int, seed: int) -> Agent:
    """Load the agent, after refusing whatever would stop its report later."""
    check_range("the number of levels", len(levels), 1, MAX_LEVELS)
    for level in levels:
        check_range("level", level, 0, MAX_SEED - 1)
    check_range("levels × max_steps", len(levels) * max_steps, 1, MAX_FRAMES)
    check_range("seed", seed, 0, 2**63)
    agent = load(source)
    if agent.origin.game is None or agent.options["actions"] != ProcGen.of(agent).actions:
        raise InputError(f"{source} was not trained on a ProcGen game, so there is no play to report on")
    return agent


def gather(
    source: str | Path,
    levels: Sequence[int],
    max_steps: int,
    seed: int,
    replay: bool,
    analyses: Path | None,
    device: str | torch.device | None,
) -> Contents:
    agent, run = open_agent(source, levels, max_steps, seed).to(find_device(device or "cpu")), run_of(source)
    if replay and not (run and (run / "history").is_dir()):
        raise InputError(f"{source} has no history to replay: give the folder of a run that kept one")
    if analyses is not None and not analyses.is_dir():
        raise InputError(f"there is no folder of analyses at {analyses}")
    saved, skipped = read_analyses(analyses or analyses_folder(source), agent)
    walk, attributions, curves = walk_through(agent, levels, max_steps, seed), [], None

    # A run without these, or with damaged ones, still has an agent to show.
    if run and (run / "config.yaml").exists():
        try:
            curves = compare_runs([run])
        except InputError as error:
            skipped["learning curves"] = str(error)
    if run and (run / "history").is_dir():
        try:
            attributions = training_frames(run, agent, walk, replay, device)
        except InputError as error:
            if replay:
                raise
            skipped["training frames"] = str(error)

    policies, spectra, env = {}, {}, ProcGen.of(agent)
    if env.game == "maze":
        policies = {level: policy_map(agent, Maze.of(env.make_level(level))) for level in levels}
    if eigen.bilinear_sites(agent):
        for name, direction in moves_and_value(agent).items():
            spectra[f"{name}, centred" if name in MOVES else name] = eigen.decompose(agent, "fc", direction)
    commands = {
        kind: shlex.join(["bimpala", c, str(source), *rest]) for kind, (c, *rest) in missing(agent, saved).items()
    }
    return Contents(
        str(source), agent, seed, replay, walk, attributions, curves, policies, spectra, saved, commands, skipped
    )
