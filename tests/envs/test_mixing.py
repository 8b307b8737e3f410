"""Kinds of level, and training on more or none of some levels."""

from collections import Counter

import numpy as np
import pytest

from bimpala import InputError
from bimpala.envs import Gymnasium, ProcGen, TrainingLevels
from bimpala.envs.kinds import parse_kind

FACTS = {"size": [3, 5, 7, 7], "corner": [True, False, True, False], "colour": ["red", "blue", "red", "red"]}


def levels_met(env, episodes):
    game, levels = env.make(1), []
    for _ in range(episodes):
        levels.append(game.level)
        game.reset()
    return levels


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("size >= 5 and corner == False", [1, 3]),
        ("size == 3 or size == 7 and corner != TRUE", [0, 3]),
        ("(size == 3 or size == 7) and corner == true", [0, 2]),
        (" 3 < Size <= 5e0", [1]),
        ("colour == 'blue' or size < -1", [1]),
    ],
)
def test_a_kind_picks_its_levels_and_reads_back_from_its_text(text, rows):
    kind = parse_kind(text)
    assert np.flatnonzero(kind.holds(FACTS)).tolist() == rows and parse_kind(str(kind)) == kind


@pytest.mark.parametrize(
    "text",
    ["size = 3", "size > corner", "print('run') == 1", "size.real > 1", "size > 1 + 1", "size in [3]", "(" * 999],
)
def test_anything_else_is_no_kind(text, capsys):
    with pytest.raises(InputError, match="is no kind of level"):
        parse_kind(text)
    assert not capsys.readouterr().out


def test_a_kind_gets_its_share_and_the_other_episodes_keep_their_levels():
    options = {"max_size": 7, "corner_share": 0.95, "num_levels": 400, "backgrounds": False}
    env = ProcGen(**options, more_of="cheese_in_corner == False", more_share=0.3)
    levels = np.array(levels_met(env, 1000))
    rare = ~np.array(env.facts(levels)["cheese_in_corner"])
    assert rare.mean() == pytest.approx(0.3 + 0.7 * 0.05, abs=0.04) and levels.max() < 400
    assert (levels == levels_met(ProcGen(**options), 1000))[~rare].all()


@pytest.mark.parametrize("make", [lambda **x: ProcGen("heist", **x), Gymnasium], ids=["heist", "gymnasium"])
def test_listed_levels_get_their_share_and_those_left_out_never_come(make):
    env = make(num_levels=4, without_levels=[1, 2], more_of=[1_000_001], more_share=0.5)
    counts = Counter(levels_met(env, 200))
    assert counts.keys() == {0, 3, 1_000_001} and 80 < counts[1_000_001] < 120
    assert env.as_task().levels.held_out(2) == range(1_000_002, 1_000_004)
    game = env.make(2)
    game.begin(77)
    assert np.array_equal(game.frame, env.make_level(77).frame)
    game.step(1)
    other = env.make(3)
    other.set_state(game.get_state())
    for _ in range(3):
        assert other.level == game.level and np.array_equal(other.frame, game.frame)
        game.reset()
        other.reset()


def test_a_kind_can_be_of_how_a_gymnasium_level_starts():
    env = Gymnasium(num_levels=100, more_of="start_2 > 0.03", more_share=1)
    assert all(env.make_level(level).frame[2] > 0.03 for level in set(levels_met(env, 20)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"more_of": "size > 7", "max_size": 7}, "none of the 50 levels"),
        ({"more_of": "sise > 3"}, "did you mean 'size'"),
        ({"more_of": "size == 'large'"}, "text with a number"),
        ({"more_of": "size > 3", "game": "heist"}, "no facts"),
        ({"more_of": [3], "without_levels": [3]}, "in both"),
        ({"more_of": []}, "names no level"),
        ({"more_of": [3], "more_share": 50}, "between 0 and 1"),
    ],
)
def test_what_cannot_be_drawn_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        ProcGen(num_levels=50, **options)


def test_held_out_levels_step_over_every_level_that_trained():
    levels = TrainingLevels(first=1_000_004, count=3, listed=(1_000_009, 1_000_001, 5))
    assert levels.held_out(3) == range(1_000_010, 1_000_013) and levels.held_out(2) == range(1_000_002, 1_000_004)
    assert levels.among(range(1_000_000, 1_000_006)) == [1_000_001, 1_000_004, 1_000_005]
    with pytest.raises(InputError, match="leaves no"):
        TrainingLevels(0, 2**31 - 2).held_out(5)
