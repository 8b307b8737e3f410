"""A task's inputs and actions have names, which are stored with a run and used wherever they are shown."""

import gymnasium
import pytest

import bimpala
from bimpala import InputError, dual, envs, viz
from bimpala.envs.actions import action_names, find_actions
from bimpala.envs.names import input_names

AUTO = {"input_names": "auto", "action_names": "auto"}
TINY = {"total_steps": 64, "data.num_envs": 4, "data.rollout_steps": 8, "data.minibatch_size": 32, "held_out": None}


def test_a_run_keeps_its_names_and_its_figures_and_questions_use_them(tmp_path):
    names = {"data.env.input_names": ["x", "$v$", "angle", "spin"], "data.env.action_names": ["west", "east"]}
    run = bimpala.fit("gymnasium", TINY | names | {"data.workers": 0}, run_dir=tmp_path)
    agent = bimpala.load(tmp_path / "agent.safetensors")
    assert input_names(agent) == input_names(run.env) == ("x", "$v$", "angle", "spin")
    assert action_names(2, agent.origin) == action_names(2, run.env) == ["west", "east"]
    assert find_actions("East", 2, agent.origin) == find_actions(1, 2, agent.origin) == [1]

    frame = run.env.make_level(0).frame
    (answer,) = dual.attribute(run, dual.decision(agent, frame, action="east"), top=1)
    texts = [text.get_text() for text in viz.plot_samples(answer, frame).axes[0].texts]
    assert dict(zip(texts[::2], map(float, texts[1::2]), strict=True)) == pytest.approx(
        dict(zip(input_names(agent), frame, strict=True)), rel=6e-3
    )


@pytest.mark.parametrize(
    ("id", "name", "sign", "input"),
    [("CartPole-v1", "push right", 1, "cart velocity"), ("MountainCar-v0", "push left", -1, "velocity")],
)
def test_a_known_action_moves_the_known_input_the_way_that_it_says(id, name, sign, input):
    env = envs.Gymnasium(id, **AUTO)

    def after(action):
        game = env.make_level(0)
        game.step(action)
        return sign * game.frame[env.input_names.index(input)]

    assert max(range(env.actions), key=after) == env.action_names.index(name)


def test_known_names_are_not_given_where_a_wrapper_may_have_changed_their_meaning():
    raw = gymnasium.make("CartPole-v1")
    swapped = gymnasium.wrappers.TransformAction(raw, lambda action: 1 - action, raw.action_space)
    assert envs.Gymnasium(raw, **AUTO).action_names and not envs.Gymnasium(swapped, **AUTO).action_names


@pytest.mark.parametrize("names", [["one"], ["a", "A"], ["1", "0"], ["value", "b"], "ab"])
def test_names_that_could_be_taken_for_another_action_are_refused(names):
    with pytest.raises(InputError, match="action_names"):
        envs.Gymnasium("CartPole-v1", action_names=names)
