"""The facts of steps, in a run's tables and in played episodes; and training without the rewards of a kind of step."""

import numpy as np
import pandas as pd
import pytest
import torch
from training import SMALL, same_weights

import bimpala
from bimpala import InputError, dual
from bimpala.dual.replay.experience import Experience
from bimpala.envs import Gymnasium, ProcGen, play, random_policy
from bimpala.envs.infos import flat
from bimpala.envs.kinds import parse_kind
from bimpala.envs.steps import played_steps, stacked
from bimpala.ppo import Rollouts

BUTTON = [
    "--config=gymnasium",
    "--data.env.id=tasks:Button-v0",
    "--total_steps=256",
    "--data.num_envs=4",
    "--data.rollout_steps=8",
    "--data.minibatch_size=16",
    "--data.passes=1",
    "--data.max_episode_steps=5",
    "--tape.every=3",
    "--held_out=null",
    "--spectra=null",
]
FAULT = "variant == 1 and action == 2"
FRAMES = torch.tensor([[0.0, 0.0], [0.3, 0.5], [0.7, 0.2]])


def presses(logits, value):
    return logits.softmax(1)[:, 2]


@pytest.fixture(scope="module")
def env():
    return Gymnasium("tasks:Button-v0")


@pytest.fixture(scope="module")
def run(train):
    return train(base=BUTTON)


@pytest.fixture(scope="module")
def answer(run, env):
    question = dual.behaviour(bimpala.load(run), FRAMES, presses)
    return dual.attribute(run, question, env=env, frames=False)[0]


def test_a_steps_facts_are_what_gymnasium_gives_in_a_plain_loop(run, env):
    steps = dual.training_steps(run, env=env)
    assert steps["sample"].tolist() == list(range(256)) and steps["timed_out"].any()
    for _, episode in steps.groupby("episode"):
        raw = env.raw()
        observation, info = raw.reset(seed=int(episode["level"].iloc[0]))
        start = int(info["place"][0])
        for step in episode.itertuples():
            assert (step.place_0, step.variant, step.door_open) == (
                *info["place"],
                info["variant"],
                info["door"]["open"],
            )
            assert (step.obs_0, step.obs_1, step.info_level, step.level_place_0) == (*observation, "hall", start)
            observation, reward, won, _, info = raw.step(step.action)
            assert (step.reward, step.next_place_0, step.solved) == (reward, *info["place"], won)
            assert (step.ended, step.timed_out) == (won or step.episode_step == 4, step.episode_step == 4 and not won)
            assert np.isnan(step.next_reward_terms_prize) != won


def test_an_answers_table_has_those_facts_without_playing_again(run, env, answer, monkeypatch):
    steps = dual.training_steps(run, env=env)
    monkeypatch.setattr(Gymnasium, "step_with_info", None)
    pd.testing.assert_frame_equal(answer.table("sample")[steps.columns], steps)


def test_a_replay_that_is_given_the_steps_plays_no_game(run, env, answer, monkeypatch):
    steps = dual.training_steps(run, env=env)
    question = dual.behaviour(bimpala.load(run), FRAMES, presses)
    monkeypatch.setattr(Gymnasium, "make", None)
    (again,) = dual.attribute(run, question, env=env, frames=False, played=steps)
    pd.testing.assert_frame_equal(again.table("sample"), answer.table("sample"))
    for other in (steps[1:], steps.assign(obs_0=0.5)):
        with pytest.raises(InputError):
            dual.attribute(run, question, env=env, frames=False, played=other)


def test_tables_are_summed_by_any_column_and_by_time(answer):
    steps = answer.table("sample")
    summed = answer.table(["variant", "action"]).set_index(["variant", "action"]).loc[1, 2]
    own = steps.query(FAULT)
    assert summed[["score", "credit", "samples"]].tolist() == pytest.approx(
        [own.score.sum(), own.credit.sum(), len(own)]
    )
    assert summed["mean_reward"] == 0.5 and summed["credit_button"] == pytest.approx(summed["credit"])
    by_time = answer.table("time")
    assert by_time["time"].tolist() == list(range(0, 256, 32))
    assert by_time["score"][1] == pytest.approx(steps["score"][32:64].sum())
    assert answer.table("is_success")["score"].sum() == pytest.approx(answer.attributed)  # empty at a first step
    with pytest.raises(InputError, match="did you mean 'variant'"):
        answer.table("varient")


def test_played_episodes_have_the_columns_of_training(run, env):
    episodes = play(random_policy(env), range(20), env=env, max_steps=4)
    steps = played_steps(env, episodes)
    assert set(steps) == set(dual.training_steps(run, env=env)) - {"sample", "advantage"}
    last = steps.groupby("episode").last()
    assert last["solved"].tolist() == [episode.solved for episode in episodes] and steps["ended"].sum() == 20
    np.testing.assert_array_equal(steps[["obs_0", "obs_1"]], np.concatenate([episode.frames for episode in episodes]))


@pytest.mark.parametrize("backgrounds", [False, True])
def test_the_facts_of_a_move_in_the_maze_agree_with_each_other_and_with_its_level(backgrounds):
    env = ProcGen(backgrounds=backgrounds, max_size=5, random_start=True)
    steps = played_steps(env, play(random_policy(env), range(12), env=env, max_steps=30))
    first = steps.query("episode_step == 0")
    assert first.eval("x == mouse_x and y == mouse_y and distance_left == distance").all()
    assert steps.query("solved").eval("next_x == cheese_x and next_y == cheese_y and next_distance_left == 0").all()
    moves = steps["action"].map({key: move for move, keys in bimpala.envs.MOVES.items() for key in keys})
    stayed = steps.eval("x == next_x and y == next_y")
    assert steps["next_hit_wall"].equals(stayed & moves.notna()) and steps["next_closer"].equals(moves == steps["way"])
    assert steps["solved"].any() and steps["next_hit_wall"].any()


def test_odd_values_of_info_follow_the_stated_rules():
    infos = [{"a": True, "b": 1, "c": float("nan"), "d": {"e": 1}, "d_e": 2}, {"b": "one", "c": 2, "f": object()}]
    table = stacked([pd.DataFrame([flat(info)]) for info in infos]).reset_index(drop=True)
    assert table["a"][0] == 1 and table["b"].tolist() == ["1", "one"] and "f" not in table
    assert (table["d_e"][0], table["d_e_"][0]) == (2, 1)
    assert [parse_kind(kind).holds(table).tolist() for kind in ("a == True", "c != 5")] == [
        [True, False],
        [False, True],
    ]


def test_rewards_of_a_kind_count_as_zero_and_the_run_resumes_and_replays(train, env):
    unpaid = train(f"--data.without_rewards={FAULT}", base=BUTTON)
    assert same_weights(unpaid, train("--data.env.kwargs={pay: 0}", base=BUTTON))
    assert dual.training_steps(unpaid, env=env).query(FAULT)["reward"].eq(0.5).all()

    stopped = train(f"--data.without_rewards={FAULT}", "--trainer.max_epochs=4", base=BUTTON)
    assert bimpala.cli.main(["fit", "--resume", str(stopped), "--trainer.max_epochs=8", "--allow_import=tasks"]) == 0
    assert same_weights(unpaid, stopped)
    question = dual.behaviour(bimpala.load(stopped), FRAMES, presses)
    (answer,) = dual.attribute(stopped, question, env=env, frames=False)
    assert answer.drift == 0 and not answer.table("sample").query(FAULT)["credit"].any()


def test_a_kind_may_name_the_facts_of_a_step_and_of_its_level_and_workers_change_nothing(train):
    kind = "--data.without_rewards=size == 3 and (next_closer == True or reward > 99)"
    runs = [train(kind, "--total_steps=128", f"--data.workers={workers}", base=SMALL) for workers in (0, 1)]
    steps = dual.training_steps(runs[0])
    counted = Experience(bimpala.Run(runs[0])).rollout(1, 0)["counted"].ravel()
    assert same_weights(*runs) and (~counted).tolist() == steps[64:].eval("size == 3 and next_closer").tolist()


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("varient == 1", "did you mean 'variant'"), ("score > 0", "unknown column"), ("info_level == 1", "compares text")],
)
def test_a_kind_that_no_step_can_have_is_refused_before_training(env, kind, cause):
    with pytest.raises(InputError, match=cause):
        Rollouts(env, without_rewards=kind)
