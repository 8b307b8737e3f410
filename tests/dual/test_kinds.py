"""The kinds of level and of step that stand out in a table of scores."""

import numpy as np
import pandas as pd
import pytest

from bimpala import InputError, viz
from bimpala.dual import StepSearch, find_kinds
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
    assert "lowered by the" in found.sentence() and not any("rare" in kind for kind in found.table().kind)


def test_two_causes_are_joined_into_a_kind_that_more_of_takes():
    table = levels(0, 3000)
    cause = table.rare | (table.height > table.height.quantile(0.95, "lower"))
    table["score"] = np.random.default_rng(0).normal(size=len(table)) + 3 * cause
    best = find_kinds(table).supporting[0]
    assert " or " in best.kind and (parse_kind(best.kind).holds(table) == cause).mean() > 0.99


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
    assert (by_table.kind, by_table.count) == ("mine == 'odd one'", table.elsewhere[::2].sum())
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
    assert all(kind.count < 4000 for kind in find_kinds(table).supporting if " or " in kind.kind)


def steps(seed, count=20_000):
    """Steps in episodes of ten, with facts of every type."""
    random = np.random.default_rng(seed)
    episode = np.arange(count) // 10
    facts = {
        "action": random.integers(5, size=count),
        "variant": random.integers(10, size=count // 10)[episode],
        "x": random.integers(9, size=count),
        "speed": random.normal(size=count).astype(np.float32),
        "room name": random.choice(["hall", "attic", None], count),
    }
    return pd.DataFrame({"episode": episode, **facts, "obs_0": facts["x"] / 4 - 1, "score": random.normal(size=count)})


@pytest.mark.parametrize(
    "cause",
    ["action == 4 and variant == 3", "action == 1 and x <= 2 and `room name` == 'attic'", "x > 2 and x <= 5"],
)
def test_a_planted_kind_of_step_is_named_at_either_end(cause):
    table = steps(0)
    inside = parse_kind(cause).holds(table)
    table["score"] += 3 * inside
    best = find_kinds(table, by="sample").supporting[0]
    assert (parse_kind(best.kind).holds(table) == inside).all() and "obs_0" not in best.kind
    assert (best.count, best.score) == (inside.sum(), pytest.approx(table.score[inside].sum()))
    assert find_kinds(table, by="sample", signal=-table.score).opposing[0].kind == best.kind


def test_two_causes_are_named_one_after_the_other_and_rewards_and_time_explain_nothing():
    table = steps(1)
    causes = [table.eval("action == 0 and speed > 1"), table.eval("action == 3 and variant == 7")]
    table["score"] += 4 * causes[0] + 3 * causes[1]
    table = table.assign(**dict.fromkeys(["reward", "advantage", "time", "credit", "next_reward_a"], table.score))
    for kind, cause in zip(find_kinds(table, by="sample").supporting, causes, strict=True):
        rows = table.eval(kind.kind)
        assert 2 * (rows & cause).sum() / (rows.sum() + cause.sum()) > 0.95


def test_one_comparison_is_the_best_of_a_plain_loop_over_all():
    table = steps(2, 2000)[["action", "variant", "x", "score"]]
    signal = table.score + 0.2 * (table.x > 5)
    kinds = [f"{name} {sign} {i}" for name in ("variant", "x") for sign in ("==", "<=", ">") for i in range(8)]

    def merit(kind):
        own = signal[table.eval(kind)]
        return (own.sum() - np.sqrt(own @ own)) / len(own) ** 0.25

    found = StepSearch(table).best(signal, depth=1)
    assert str(found.kind) == max(kinds, key=merit) and found.merit == pytest.approx(max(map(merit, kinds)))


def test_a_signal_that_one_episode_holds_gives_no_kind():
    table = steps(3, 2000)
    assert StepSearch(table).best(table.episode == 7) is None
