"""The kinds of level that stand out in a table of scores."""

import numpy as np
import pandas as pd
import pytest

from bimpala import InputError, viz
from bimpala.dual import find_kinds
from bimpala.envs.kinds import parse_kind


def levels(seed, count=400):
    """Scores with heavy and lopsided tails, and facts that mean nothing."""
    random = np.random.default_rng(seed)
    scores = random.standard_t(1.5, count) + random.lognormal(0, 2, count) * random.choice([-1, 1])
    facts = {
        "rare": random.random(count) < 0.02,
        "size": random.choice([3, 5, 7], count),
        "height": random.normal(size=count),
        "colour": random.choice(["red", "green", "blue"], count),
    }
    return pd.DataFrame({"level": np.arange(count), "score": scores - scores.mean(), **facts})


def planted(seed, count=4000):
    """The levels with `elsewhere` oppose, and most of all those of them with a small `x`."""
    random = np.random.default_rng(seed)
    elsewhere = random.random(count) < 0.05
    x = np.where(elsewhere, random.integers(0, 4, count), 3)
    scores = random.standard_t(3, count) + 0.1 - elsewhere * np.where(x == 0, 4, 2)
    return levels(seed, count).assign(score=scores, elsewhere=elsewhere, x=x)


def test_scores_that_mean_nothing_name_a_kind_in_at_most_one_trial_of_twenty():
    named = [bool(len(find_kinds(levels(seed, 200)).table())) for seed in range(200)]
    assert np.mean(named) <= 0.05


def test_nothing_stands_out_among_equal_scores_or_too_few_levels():
    for table in (levels(0).assign(score=1.0), levels(0, 6)):
        found = find_kinds(table)
        assert found.table().empty and str(found).startswith("No kind of level stands out")


@pytest.mark.parametrize("seed", range(3))
def test_the_whole_cause_is_named_and_not_its_strongest_part(seed):
    table = planted(seed)
    found = find_kinds(table)
    first = found.table().iloc[0]
    assert first.kind == "elsewhere == True" and found.supporting[0].kind == "elsewhere == False"
    inside, outside = table.score[table.elsewhere], table.score[~table.elsewhere]
    assert (first.levels, first.score) == (len(inside), pytest.approx(inside.sum()))
    assert first.others == pytest.approx(len(inside) * outside.mean())
    assert first.low < first.score < first.high < first.others
    assert found.opposing[0].members == tuple(table.level[table.elsewhere])
    assert "lowered most clearly by the" in found.sentence() and not any("rare" in kind for kind in found.table().kind)


def test_two_causes_are_joined_into_a_kind_that_more_of_takes():
    table = levels(0, 3000)
    cause = table.rare | (table.height > table.height.quantile(0.95, "lower"))
    table["score"] = np.random.default_rng(0).normal(size=len(table)) + 3 * cause
    best = find_kinds(table).supporting[0]
    assert " or " in best.kind and (parse_kind(best.kind).holds(table) == cause).all()


def test_levels_that_only_raised_it_less_are_not_said_to_lower_it():
    table = planted(0)
    found = find_kinds(table.assign(score=table.score + 20))
    assert found.supporting and not found.opposing


def test_own_facts_come_as_a_function_or_as_a_table_that_may_lack_levels():
    table = planted(0)
    bare = table[["level", "score"]]
    by_function = find_kinds(bare, lambda numbers: {"mine": table.elsewhere[numbers]})
    some = table.loc[::2, ["level"]].assign(mine=np.where(table.elsewhere[::2], "odd one", "usual"))
    assert by_function.opposing[0].kind == "mine == True"
    by_table = find_kinds(bare, some).opposing[0]
    assert (by_table.kind, by_table.levels) == ("mine == 'odd one'", table.elsewhere[::2].sum())
    refused = {
        "no facts": None,
        "cannot be called `score`": bare,
        "one value for each": lambda _: {"mine": [1]},
        "none of the levels": some.assign(level=some.level + 10**6),
        "one row for each": some.assign(level=1),
    }
    for cause, facts in refused.items():
        with pytest.raises(InputError, match=cause):
            find_kinds(bare, facts)


def test_the_picture_has_a_bar_for_each_kind_as_long_as_its_mean_score():
    found = find_kinds(planted(0))
    bars = [bar.get_width() for bar in viz.plot_kinds(found).axes[0].patches]
    assert sorted(bars) == pytest.approx(sorted(found.table().eval("score / levels")))


def test_a_join_does_not_grow_to_nearly_all_levels():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"level": range(8000), "rare": random.random(8000) < 0.01, "way": random.integers(20, size=8000)}
    )
    table["score"] = random.normal(size=8000) + 0.5 * (table.way < 4) - 12 * table.rare + 0.1
    assert all(kind.levels < 4000 for kind in find_kinds(table).supporting if " or " in kind.kind)
