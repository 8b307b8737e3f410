import numpy as np
import pytest
import yaml
from torch.utils.tensorboard import SummaryWriter

from bimpala import InputError
from bimpala.compare import compare_runs
from bimpala.envs import ProcGen
from bimpala.envs.met import Met
from bimpala.run import Run
from bimpala.viz.comparison import plot_curves


def log(folder, steps, value, held_out=None, **options):
    with SummaryWriter(folder, **options) as writer:
        for step in steps:
            if value(step) is not None:
                writer.add_scalar("charts/episodic_return", value(step), step)
            writer.add_scalar("losses/entropy", 2.0, step)
            writer.add_scalar("losses/unexplained_variance", 0.5, step)
        for step, score in (held_out or {}).items():
            writer.add_scalar("charts/held_out_return", score, step)


@pytest.fixture
def run(small_run, tmp_path):
    """A real run's config with some settings changed, beside curves whose values are known."""
    text = (small_run / "config.yaml").read_text()

    def run(seed, value=lambda step: 1.0, *, game="maze", gate="bilinear", end=1000, held_out=None, env=None, **data):
        config = yaml.safe_load(text) | {"seed_everything": seed}
        config["data"]["init_args"] |= {"max_episode_steps": None} | data
        config["data"]["init_args"]["env"]["init_args"]["game"] = game
        if env:
            config["data"]["init_args"]["env"] = {"class_path": f"bimpala.envs.{env.pop('kind')}", "init_args": env}
        config["model"]["init_args"]["network"]["init_args"]["gate"] = gate
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        log(folder, range(100, end + 1, 100), value, held_out)
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        return folder

    return run


def test_scores_are_normalised_and_pooled_over_games(run):
    returns = {
        ("maze", "bilinear"): (7.5, 10),
        ("heist", "bilinear"): (3.5, 8.375),
        ("maze", "relu"): (5, 6),
        ("heist", "relu"): (3.5, 10),
    }
    runs = [
        run(seed, game=game, gate=gate, held_out={500: 0, 1000: score})
        for (game, gate), scores in returns.items()
        for seed, score in enumerate(scores)
    ]
    found = compare_runs(runs)
    assert (found.score, found.games) == ("held_out", ("maze", "heist"))
    assert {(group.game, group.label): group.scores for group in found.groups} == returns
    assert vars(found.groups[0].normalised) == pytest.approx({"mean": 0.75, "low": -2.4266, "high": 3.9266}, abs=1e-4)
    # Normalised, they are 0, 0.5, 0.75, 1 and 0, 0, 0.2, 1.
    assert [found.iqm[label].mean for label in ("bilinear", "relu")] == pytest.approx([0.625, 0.1])
    assert found.difference.mean == pytest.approx(0.525)
    assert found.difference.low < 0 < found.difference.high
    assert compare_runs(runs[::-1]).difference == found.difference
    assert [axis.get_ylabel() for axis in plot_curves(found).axes[::3]] == ["maze, 2 seeds", "heist, 2 seeds"]


def test_runs_of_unequal_length_are_read_at_the_same_step(run):
    long = run(1, float, end=20_000, held_out={500: 6, 1000: 7, 20_000: 10})
    short = run(2, lambda step: 3.0 * step, held_out={500: 5})
    found = compare_runs([long, short])
    (group,) = found.groups
    assert (group.scored_at, group.scores) == (500, (6, 5))
    np.testing.assert_allclose(group.curves["return"].mean, 2 * np.arange(100, 1001, 100))
    assert any(str(short) in note and "1,000" in note for note in found.notes)

    later = compare_runs([long, short], steps=20_000, score="training")
    assert later.groups[0].scores == (np.mean(range(18_100, 20_001, 100)),)
    np.testing.assert_allclose(
        later.groups[0].curves["return"].mean, np.arange(100, 20_001, 100).reshape(50, 4).mean(1)
    )
    assert any(note.startswith(f"Left out {short}") for note in later.notes)


def test_a_resumed_run_drops_what_was_logged_after_its_checkpoint(run):
    folder = run(1, lambda step: 1.0 if step <= 400 else 99.0)
    next(folder.glob("events.*")).rename(folder / "events.out.tfevents.0")
    log(folder, [500, 600], lambda step: 2.0, purge_step=401)
    assert compare_runs([folder]).groups[0].curves["return"].mean.tolist() == [1, 1, 1, 1, 2, 2]


def test_training_scores_say_what_they_are(run):
    runs = [run(1), run(2, lambda step: 3.0 if step == 200 else None)]
    found = compare_runs(runs)
    notes = " ".join(found.notes)
    assert found.score == "training"
    assert "Scores are training returns" in notes and f"{runs[1]} has no score" in notes
    assert "weighs iterations" in notes and "weighs iterations" not in " ".join(compare_runs(runs[:1]).notes)
    assert np.isnan([found.groups[0].score.mean, found.iqm["bilinear"].mean]).all()
    assert np.nan_to_num(found.groups[0].curves["return"].mean).tolist() == [0, 2, *[0] * 8]
    with pytest.raises(InputError, match="--score training"):
        compare_runs(runs, score="held_out")


def test_the_span_in_which_only_short_episodes_end_is_marked(run):
    game = ProcGen("maze").make_level(0)
    timeout = next(step for step in range(1, 5000) if game.step(4)[1])
    for cut in (None, 16):
        found = compare_runs([run(1, num_envs=3, max_episode_steps=cut)])
        assert found.groups[0].first_timeout == 3 * (cut or timeout)
        assert f"Before step {3 * (cut or timeout):,}" in " ".join(found.notes)


def test_runs_with_other_settings_are_not_pooled_as_seeds(run):
    found = compare_runs([run(1, gamma=0.5), run(2, gamma=0.5, workers=3), run(1, gamma=0.75)])
    assert {g.label: len(g.runs) for g in found.groups} == {"bilinear, gamma=0.5": 2, "bilinear, gamma=0.75": 1}
    with pytest.raises(InputError, match="same settings and seed"):
        compare_runs([run(1), run(1)])


def test_labels_name_only_the_settings_that_tell_groups_apart(run):
    both = {"gamma": 0.5, "gae_lambda": 0.5, "passes": 7}
    control, other, relu = compare_runs([run(1), run(1, **both), run(1, gate="relu", **both)]).groups
    assert [group.label.count("=") for group in (control, other, relu)] == [1, 1, 0]
    assert set(other.changes) == {"gamma=0.5", "gae_lambda=0.5", "passes=7"}


def test_a_difference_is_paired_only_between_runs_with_the_same_first_weights(run):
    def seeds(scores, first=1, **settings):
        return [run(seed, held_out={1000: score}, **settings) for seed, score in enumerate(scores, first)]

    runs = seeds([1, 5, 9]) + seeds([2, 6, 10], gamma=0.5) + seeds([2, 6, 10], gate="relu")
    control, paired, relu, others = compare_runs(runs + seeds([2, 6, 10], first=4, gamma=0.25)).groups
    assert control.difference is None and [group.paired for group in (paired, relu, others)] == [True, False, False]
    assert vars(paired.difference) == {"mean": 1, "low": 1, "high": 1}
    assert relu.difference == others.difference and relu.difference.low < -5


def test_training_scores_under_other_limits_or_on_other_levels_are_set_apart(run):
    held_out = {1000: 7}
    runs = [run(1, held_out=held_out), run(1, max_episode_steps=16, held_out=held_out)]
    assert [group.game for group in compare_runs(runs).groups] == ["maze", "maze"]
    plain, cut = compare_runs(runs, score="training").groups
    assert (plain.game, cut.game, cut.normalised) == ("maze", "maze (16 steps)", None)

    runs = [run(1, env={"kind": "ProcGen", "game": "maze", "num_levels": n}, held_out=held_out) for n in (0, 10)]
    assert len({group.game for group in compare_runs(runs).groups}) == 1
    assert len({group.game for group in compare_runs(runs, score="training").groups}) == 2


@pytest.mark.parametrize("other", [{"kwargs": {"max_episode_steps": 50}}, {"wrappers": ["ClipReward"]}])
def test_an_environment_with_other_options_is_another_game(run, other):
    envs = [{"kind": "Gymnasium", "id": "CartPole-v1"} | options for options in ({}, other)]
    found = compare_runs([run(seed, env=env, held_out={1000: 7}) for seed, env in enumerate(envs)])
    assert len({group.game for group in found.groups}) == 2
    assert [group.label for group in found.groups] == ["bilinear", "bilinear"]


def test_mazes_that_were_held_out_by_number_are_not_pooled_with_those_held_out_by_content(run):
    runs = [run(seed, held_out={1000: 7}) for seed in (1, 2)]
    assert len(compare_runs(runs).groups) == 1
    Met().save(Run(runs[0]).met_file)
    games = [group.game for group in compare_runs(runs).groups]
    assert games == ["maze, held_out_by=content", "maze, held_out_by=number"]


def test_the_interquartile_mean_uses_only_games_that_every_agent_has(run):
    found = compare_runs([run(1), run(1, gate="relu"), run(1, game="heist"), run(1, game="miner")])
    assert found.games == ("maze",)
    assert found.groups[-1].normalised is None
    assert "leaves out heist, miner" in found.notes[-1]


def test_what_is_not_a_run_is_refused(run, tmp_path):
    folder = run(1, end=0)
    for text, message in (
        (None, "no curves yet"),
        ("{", "not valid YAML"),
        ("format: 9", "upgrade"),
        ("format: 1", "PPO"),
    ):
        if text:
            (folder / "config.yaml").write_text(text)
        with pytest.raises(InputError, match=message):
            compare_runs([folder])
