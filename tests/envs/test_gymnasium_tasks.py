"""Gymnasium's kinds of observation, wrappers, limits and pictures, and every command on two of its tasks."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from tasks import Cue
from training import same_weights

import bimpala
from bimpala import InputError, Run, dual, envs
from bimpala.envs import Gymnasium
from bimpala.envs.origins import can_make, make_again
from bimpala.envs.task import GYMNASIUM, Task
from bimpala.nn import MLP

STACK = {"class_path": "gymnasium.wrappers.FrameStackObservation", "init_args": {"stack_size": 3}}
TINY = ["--config=gymnasium", "--total_steps=128", "--data.num_envs=4", "--data.rollout_steps=16", "--data.passes=1"]
TINY += ["--data.minibatch_size=32", "--model.network.hidden=8", "--held_out={levels: 1, times: 1, max_steps: 4}"]
gymnasium.register("Cue-v0", Cue)


def seeing(space, observation):
    return type("Odd", (Cue,), {"observation_space": space, "see": lambda _: observation})()


@pytest.mark.parametrize(
    ("space", "observation", "frame"),
    [
        (spaces.Discrete(3, start=1), 2, [0, 1, 0]),
        (spaces.MultiDiscrete([2, 3]), np.array([1, 0]), [0, 1, 1, 0, 0]),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]), (0, np.array([1, 1])), [1, 0, 1, 1]),
        (spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Discrete(2)), {"b": 1, "a": [0.5]}, [0.5, 0, 1]),
        (spaces.Box(0, 255, (2,), np.uint8), [3.0, 255], [3, 255]),
    ],
)
def test_each_kind_of_observation_becomes_a_frame(space, observation, frame):
    assert Gymnasium(seeing(space, observation)).make_level(0).frame.tolist() == frame


@pytest.mark.parametrize(
    ("space", "observation", "cause"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), np.array([1, 0.5]), "0.5, which uint8 cannot"),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([1, 300]), "300, which uint8 cannot"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"shape is \(3, 2\)"),
        (spaces.Box(0, 1, (2,)), np.array([0, np.nan]), "not finite"),
        (spaces.Box(0, 1, (2,)), np.array([0, 90]), "90, far outside"),
        (spaces.Discrete(3), -1, "the state -1"),
        (spaces.Tuple([spaces.Discrete(3)]), (3,), "the state 3"),
        (spaces.Text(4), "word", "no fixed count"),
    ],
)
def test_an_observation_that_does_not_fit_its_space_is_refused(space, observation, cause):
    with pytest.raises(InputError, match=f"Odd.*{cause}"):
        MLP.of(seeing(space, observation))


@pytest.mark.parametrize(
    ("id", "names", "cause"),
    [
        ("CartPole-v1", ["gymnasium.wrappers.NormalizeObservation", STACK], "wrapper NormalizeObservation"),
        ("CartPole-v1", [STACK, "gymnasium.wrappers.NormalizeReward"], "wrapper NormalizeReward"),
        ("FrozenLake8x8-v1", ["gymnasium.wrappers.NormalizeReward"], "wrapper NormalizeReward"),
        ("MiniGrid-Empty-5x5-v0", ["minigrid.wrappers.PositionBonus"], "wrapper PositionBonus"),
        ("MiniGrid-Empty-5x5-v0", ["gymnasium.wrappers.FlattenObservation"], "FlattenObservation.*ImgObsWrapper first"),
        ("CartPole-v1", [STACK["class_path"]], "FrameStackObservation.*stack_size"),
        ("CartPole-v1", [{"class": "a.B"}], "`class_path` and `init_args`"),
    ],
)
def test_a_wrapper_that_cannot_be_used_is_named(id, names, cause):
    with pytest.raises(InputError, match=cause):
        Gymnasium(id, wrappers=names)


def test_minigrid_gives_its_grid_unless_the_mission_matters():
    env = Gymnasium("MiniGrid-Empty-5x5-v0")
    assert np.array_equal(env.make_level(3).frame, env.raw().reset(seed=3)[0]["image"]) and env.timeout == 100
    flat = Gymnasium(env.id, wrappers=["minigrid.wrappers.ImgObsWrapper", "gymnasium.wrappers.FlattenObservation"])
    assert flat.shape == (147,)
    with pytest.raises(InputError, match=r"mission.*FlatObsWrapper"):
        Gymnasium("MiniGrid-Fetch-5x5-N2-v0")
    assert Gymnasium("MiniGrid-Fetch-5x5-N2-v0", wrappers=["minigrid.wrappers.FlatObsWrapper"]).shape[0] > 147
    stored = Task(GYMNASIUM, {"id": "MiniGrid-Fetch-5x5-N2-v0"})  # of a run that saw the grid alone
    assert make_again(stored).shape == (7, 7, 3)


def test_a_given_env_plays_as_its_owner_changed_it_and_is_left_alone():
    given = wrappers.TimeLimit(gymnasium.make("Cue-v0"), 7)
    given.unwrapped.length = 4
    assert envs.evaluate(MLP(2, actions=2), levels=3, env=given).mean_steps.mean == 4
    assert not hasattr(given.unwrapped, "time")
    with pytest.raises(InputError, match=r"single gymnasium\.Env"):
        envs.evaluate(MLP(2, actions=2), env=gymnasium.make_vec("Cue-v0"))


class Rebuilt(Cue, gymnasium.utils.EzPickle):
    def __init__(self, length=10):
        super().__init__(length)
        gymnasium.utils.EzPickle.__init__(self, length)


def test_an_env_whose_copy_would_lose_a_setting_is_refused_but_not_for_having_been_played():
    given = Rebuilt(length=4)
    given.reset(seed=3)
    given.step(given.action_space.sample())
    assert len(envs.play(MLP(2, actions=2), [0], env=given)[0].actions) == 4
    given.length = 6
    with pytest.raises(InputError, match="copy loses its `length`"):
        Gymnasium(given)


def test_a_wrappers_function_looks_at_the_copy_that_it_is_in():
    inner = Cue()
    inner.reset(seed=0)
    game = Gymnasium(wrappers.TransformObservation(inner, lambda _: inner.see(), None)).make_level(0)
    game.step(0)
    assert game.frame[1] == pytest.approx(0.1) and inner.time == 0


def test_more_actions_than_a_byte_holds_are_refused():
    env = Gymnasium(Cue())
    env.actions = 300
    with pytest.raises(InputError, match="256"):
        envs.random_policy(env)


def test_an_mlp_takes_its_scales_from_bounds_that_mean_something():
    assert MLP.of("Acrobot-v1").options["scale"] == pytest.approx([1, 1, 1, 1, 1 / 4 / np.pi, 1 / 9 / np.pi], rel=1e-2)
    assert MLP.of(seeing(spaces.Box(-np.inf, 1e30, (2,)), [-50, 0])).options["scale"] == [0.02, 1]
    assert MLP.of(seeing(spaces.Box(0, 255, (2,), np.uint8), [8, 0])).options["scale"] == [0.125]


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"id": "minigrid:MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers.FullyObsWrapper", STACK]}, True),
        ({"id": "minigrid:this:Cue-v0"}, False),
        ({"id": "minigrid.manual_control:Cue-v0"}, False),
        ({"id": "Cue-v0", "wrappers": ["gymnasium.wrappers.RecordVideo"]}, False),
        ({"id": "Cue-v0", "wrappers": [{"class_path": "gymnasium.wrappers.FlattenObservation.__init__"}]}, False),
    ],
)
def test_a_file_may_name_only_the_two_libraries_own_observation_wrappers(options, allowed):
    assert can_make(Task(GYMNASIUM, options)) == allowed


def test_a_task_without_an_end_is_stopped_and_the_result_says_so():
    result = envs.evaluate(MLP(2, actions=2), levels=2, max_steps=30, env=Cue(length=None))
    assert (result.stopped, result.mean_steps.mean) == (2, 30)
    assert envs.evaluate(MLP(2, actions=2), levels=2, max_steps=30, env=Cue(length=30)).stopped == 0


def test_an_episode_is_shown_as_the_environment_renders_it():
    env = Gymnasium("MiniGrid-Empty-5x5-v0")
    (episode,) = envs.play(envs.random_policy(env), [1], max_steps=9, env=env)
    raw = gymnasium.make(env.id, render_mode="rgb_array")
    raw.reset(seed=1)
    for picture, action in zip(episode.shown(env), episode.actions, strict=True):
        assert np.array_equal(picture, raw.render())
        raw.step(action)
    (blind,) = envs.play(MLP(2, actions=2), [1], env=Cue())
    assert np.array_equal(blind.shown(Gymnasium(Cue())), blind.frames)


def test_env_takes_an_id_or_a_class(cli):
    bimpala.save(MLP(2, actions=2), "agent.safetensors")
    for name in ("Cue-v0", "tasks.Cue"):
        assert cli.json("evaluate", "agent.safetensors", "--env", name, "--levels=1")["mean_steps"] == 10
    assert "--game" in cli.refusal("evaluate", "agent.safetensors", "--mode=hard")


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize(
    ("task", "inputs"),
    [
        (["--data.env.id=FrozenLake-v1", f"--data.env.wrappers=[{STACK}]", "--data.level_replay={}"], 48),
        (["--data.env.id=MiniGrid-Empty-5x5-v0", "--data.env.kwargs={max_steps: 6}", "--data.env.more_of=[5]"], 147),
    ],
    ids=["FrozenLake", "MiniGrid"],
)
@pytest.mark.slow
def test_every_command_works_on_a_run_that_names_only_its_task(cli, train, task, inputs):
    folder = train(*task, base=TINY)
    half = train(*task, "--trainer.max_epochs=1", base=TINY)
    cli.text("fit", "--resume", half, "--trainer.max_epochs=2")
    assert same_weights(folder, half)
    run = Run(folder)
    assert run.settings["model.network.inputs"] == inputs
    assert cli.json("evaluate", run, "--levels=2")["environment"] == run.env.title
    for options in ([], ["--site=network", "--replay"], ["--eigenvalue=0", "--action=1", "--replay"]):
        assert cli.json("attribute", run, "--top=1", *options)["residual"] < 1e-2
    assert cli.json("decompose", run, "--action=1", "--levels=2", "--top=1")["residual"] < 1e-4
    assert cli.json("circuit", run)["residual"] < 1e-4
    assert cli.json("ablate", run, "--levels=1", "--keep=1")["basis"] == "actions"
    frames = run.env.random_frames(60)
    np.savez("examples.npz", frames=frames, labels=np.arange(60) % 2 == 0, levels=np.arange(60))
    assert "fc" in cli.json("probe", run, "--examples=examples.npz")["sites"]
    other = train(*task, "--seed_everything=2", base=TINY)
    assert cli.json("compare", run, other, "--top=1")["groups"][0]["matches"]
    assert cli.json("report", run, "--level=1", "--max_steps=2")["training_frames"] > 0
    (answer,) = dual.attribute(run, dual.decision(run.agent(), frames[0]), top=1)
    assert answer.supporting[0].frame.shape == run.env.shape and min(answer.supporting[0].shown.shape[:2]) >= 160
