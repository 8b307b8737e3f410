"""What the page concludes changes with the data."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pages import macros, words_of

from bimpala.analyses import load
from bimpala.envs import ProcGen, evaluate, random_policy
from bimpala.envs.maze import Maze
from bimpala.envs.policy_map import PolicyMap
from bimpala.probes import verdicts
from bimpala.report import examination
from bimpala.report.contents import right_moves
from bimpala.report.saved import Card
from bimpala.results import Estimate

STORED = Path(__file__).parents[1] / "stored" / "analyses" / "named"


def stored(name):
    return load(STORED / name).result


def answer(result):
    card = Card("name", result.COMMAND, result, {}, [], {})
    return words_of(macros(f"analyses/{result.COMMAND}.html").answer(card))


@pytest.mark.parametrize(("pixels", "learnt"), [(0.99, False), (0.7, True)])
def test_a_probe_is_set_against_its_best_control(pixels, learnt):
    probes = stored("probe")
    site = next(iter(probes.sites.values()))
    controls = {"shuffled": {"f1": 0.5}, "untrained": {"f1": 0.6}, "pixels": {"f1": pixels}}
    scores = {"stem": 0.8, "fc": 1.0}
    sites = {name: replace(site, scores=site.scores | {"f1": f1}, controls=controls) for name, f1 in scores.items()}
    said = answer(replace(probes, sites=sites))
    assert "fc" in said and "stem" not in said and f"{pixels:.3f}" in said
    assert ("easier" in said) == learnt


@pytest.mark.parametrize(
    ("shares", "intact", "expected"),
    [([0.6, 0.98, 1.0], 1.0, "top 4 "), ([0.1, 0.2, 0.3], 1.0, "None"), ([0.3, 0.3, 0.3], 0.3, "too poorly")],
)
def test_an_ablation_names_the_fewest_terms_that_keep_a_skill_beyond_random_actions(shares, intact, expected):
    study = stored("ablate")

    def solving(share):
        return replace(study.intact, solved=Estimate(share, share, share))

    played = {"top": tuple(map(solving, shares)), "intact": solving(intact), "random": solving(0.25), "control": ()}
    assert expected in answer(replace(study, basis="actions", keep=(1, 4, 8), **played))


def test_only_a_test_of_the_probes_own_part_shows_that_it_is_used():
    result = stored("explain")
    test = replace(result.interventions[-1], intervention="patching", measure="policy")

    def said(whole, direction):
        outcomes = {"all of fc": whole, "probe's direction": direction}
        tests = [replace(test, target=target, verdict=verdict) for target, verdict in outcomes.items()]
        return answer(replace(result, interventions=tests))

    assert "evidence" in said(verdicts.CAUSAL, verdicts.CAUSAL)
    assert "but no test" in said(verdicts.CAUSAL, verdicts.DECODABLE)
    assert said(verdicts.INCONCLUSIVE, verdicts.UNSPECIFIC).startswith("No test")


def test_the_policys_finding_counts_the_cells_whose_likeliest_move_is_right():
    maze = Maze.from_text("M.C..")
    always_right = PolicyMap(maze, maze.free, np.eye(5)[[3] * 4], np.zeros(4))
    assert sorted(right_moves({0: always_right})) == [False, False, True, True]


def test_an_agent_is_better_than_random_only_beyond_both_intervals(maze):
    env = ProcGen.of(maze)
    random = evaluate(random_policy(env), levels=20, max_steps=12, env=env)
    sure = replace(random, solved=Estimate(1, 0.9, 1))
    overpaid = replace(random, mean_return=Estimate(10, 9.9, 10))
    by_return = (replace(overpaid, solved=None), replace(random, solved=None), "better")
    for ours, theirs, verdict in (
        (overpaid, random, "much like"),
        (sure, random, "better"),
        (random, sure, "worse"),
        by_return,
    ):
        assert verdict in macros("scores.html").against_random(examination.Test(None, ours, theirs))
