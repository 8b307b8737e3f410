"""A finding must change with the data."""

import re
from pathlib import Path

import numpy as np
import pytest

from bimpala.analyses.results import Analysis, load
from bimpala.display import Table
from bimpala.envs import Episode, ProcGen, evaluate, random_policy
from bimpala.envs.maze import Maze
from bimpala.envs.policy_map import PolicyMap
from bimpala.probes import verdicts
from bimpala.report import examination, findings


def finding(name, **changes):
    stored = load(Path(__file__).parents[1] / "stored" / "analyses" / "named" / name)
    return Analysis(stored.command, stored.data | changes).numbers.finding()


def sentence(name, **changes):
    return finding(name, **changes).sentence


@pytest.mark.parametrize(("pixels", "follows"), [(1.0, "says nothing of what was learnt"), (0.7, "easier to read")])
def test_a_probe_is_set_against_its_best_control(pixels, follows):
    controls = {"shuffled": {"f1": 0.5}, "untrained": {"f1": 0.6}, "pixels": {"f1": pixels}}
    sites = {"stem": {"f1": 0.8, "ridge": 1, "controls": controls}, "fc": {"f1": 1.0, "ridge": 1, "controls": controls}}
    said = sentence("probe", sites=sites, concept="cheese_at", cell=[7, 5])
    assert f"at fc, with F1 1.000; the best control, the raw pixels, scores {pixels:.3f}" in said and follows in said


@pytest.mark.parametrize(
    ("solved", "intact", "words"),
    [
        ([0.6, 0.98, 1.0], 1.0, "With only the top 4 eigenvectors of each action, the agent solves 98.0%"),
        ([0.1, 0.2, None], 1.0, "None of the cuts tried keeps its skill. With only the top 8"),
        ([0.0, 0.0, 0.0], 0.0, "The intact agent solves too little"),
    ],
)
def test_an_ablation_names_the_fewest_that_keep_the_skill(solved, intact, words):
    rows = [{"keep": k, "solved": x, "control": {"solved": 0.25}} for k, x in zip((1, 4, 8), solved, strict=True)]
    said = sentence(
        "ablate", rows=rows, intact={"solved": intact}, sites=["fc"], basis="actions", levels=9, max_steps=9
    )
    assert said.startswith(words) and said.endswith("at random, it solves 25.0%.")


@pytest.mark.parametrize(
    ("whole", "direction", "words"),
    [
        (verdicts.CAUSAL, verdicts.CAUSAL, "some evidence that the agent uses what the probe"),
        (verdicts.CAUSAL, verdicts.DECODABLE, "no test shows that it uses the part that the probe reads"),
        (verdicts.INCONCLUSIVE, verdicts.UNSPECIFIC, "No test shows"),
    ],
)
def test_only_a_test_of_the_probes_own_part_shows_that_it_is_used(whole, direction, words):
    centres = {"baseline": 0.4, "treated": 0.1, "control": 0.3}
    means = {name: {"mean": x, "low": None, "high": None} for name, x in centres.items()} | {"margin": 0.01}
    means |= {"effect": {"mean": 0.3, "low": 0.2, "high": 0.4}, "excess": {"mean": 0.2, "low": 0.1, "high": 0.3}}
    effects = [
        {"intervention": "patching", "target": target, "measure": "arrows", "verdict": verdict, **means}
        for target, verdict in (("all of fc", whole), ("probe's direction", direction))
    ]
    found = finding("explain", interventions=effects, concept="distance", cell=None)
    assert words in found.sentence
    assert "from 0.400 to 0.100, and with the control to 0.300" in found.details["Patch all of fc"][1]
    assert ("beats the control by 0.200 [0.100, 0.300]" in str(found.details)) == (whole == verdicts.CAUSAL)


@pytest.mark.parametrize(
    ("output", "first"),
    [
        (0.4, "Where the two ways part, the mouse heads for the top-right corner"),
        (-0.4, "Where the two ways part, the mouse heads for the cheese"),
        (0.01, "Training moved"),
    ],
)
def test_the_corner_behaviour_is_told_by_its_sign(output, first):
    assert sentence("behaviour", output=output).startswith(first)


def test_the_share_that_is_listed_is_that_of_the_levels_in_the_tables():
    stored = load(Path(__file__).parents[1] / "stored" / "analyses" / "named" / "behaviour")
    parts = list(stored.summary())
    tables = [part for part in parts if isinstance(part, Table) and part.title.startswith("The levels that")]
    listed = sum(abs(float(score)) for table in tables for _, score in table.rows)
    said = float(re.search(r"levels listed come to ([\d.]+)%", str(stored))[1]) / 100
    assert said == pytest.approx(listed / abs(stored["cancellation"] * stored["attributed"]), rel=2e-3)
    assert said != pytest.approx(stored["shown"], rel=0.05)


def test_the_policys_finding_counts_the_cells_whose_likeliest_move_is_right():
    maze = Maze.from_text("M.C..")
    always_right = PolicyMap(maze, maze.free, np.eye(5)[[3] * 4], np.zeros(4))
    assert "in 50% of 4 cells" in findings.policy([always_right])


def test_an_agent_is_better_than_random_only_beyond_both_intervals(maze):
    env = ProcGen.of(maze)
    agent, random = (evaluate(each, levels=20, max_steps=12, env=env) for each in (maze, random_policy(env)))
    sure = type(agent).of([episode for episode in agent.episodes if episode.solved])
    for ours, theirs, verdict in ((random, random, "much like"), (sure, random, "better"), (random, sure, "worse")):
        played = examination.Examination(env, 12, 0, (examination.Test("20 levels", None, range(20), ours, theirs),))
        assert f"plays {verdict}" in findings.result(played)


def test_one_episode_is_not_called_episodes():
    episode = Episode(3, np.zeros(2), np.zeros(2), False, None)
    assert findings.play([episode], 5) == "The episode that is shown here is not solved."
    assert findings.play([episode] * 2, 2).endswith("it solves 0; 2 had not ended by step 2, where this page stops.")


def test_an_ablation_shows_nothing_if_random_actions_do_as_well():
    rows = [{"keep": 1, "solved": 0.5, "control": None}]
    said = sentence("ablate", rows=rows, intact={"solved": 0.5}, random={"solved": 0.46})
    assert said.startswith("The intact agent solves too little") and said.endswith("Random actions solve 46.0%.")
