import itertools
import shutil
from contextlib import nullcontext

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from training import same_weights

import bimpala
from bimpala import InputError, Run, dual
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.learner import Snapshot
from bimpala.envs import Gymnasium, ProcGen
from bimpala.envs.vector import VectorEnv
from bimpala.nn import MLP, Origin
from bimpala.ppo.actor import Actor
from bimpala.ppo.collect import Collector

pytestmark = pytest.mark.usefixtures("blank_figures")

CARTPOLE = ["--config=cartpole", "--total_steps=256", "--data.num_envs=4", "--data.rollout_steps=16"]
CARTPOLE += ["--data.minibatch_size=32", "--held_out.levels=2", "--data.env.kwargs={max_episode_steps: 12}"]


class Clock(gymnasium.Env):
    """It counts its steps, and pays 1 for each. With `drift`, each episode starts from another count."""

    observation_space, action_space = (
        gymnasium.spaces.Box(0, np.inf, (1,), float),
        gymnasium.spaces.Discrete(2, start=5),
    )
    starts = itertools.count()

    def __init__(self, drift=False, dies=False):
        self.drift, self.dies = drift, dies

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = float(self.drift * next(self.starts))
        return np.array([self.time]), {}

    def step(self, action):
        assert action in (5, 6)
        self.time += 1
        return np.array([self.time]), 1.0, self.dies and self.time == 3, False, {}


gymnasium.register("Clock-v0", Clock, max_episode_steps=3)


@pytest.mark.parametrize("dies", [False, True])
def test_the_last_observations_value_counts_only_where_time_ran_out(dies):
    env, network = Gymnasium("Clock-v0", kwargs={"dies": dies}), MLP(1, actions=2)
    collector = Collector(VectorEnv(env, [0]), 0.5, 0.0, False, None)
    rollout = collector.collect(
        Actor(network, 1, env, nullcontext, False), np.zeros((4, 1, 2), "f"), torch.zeros(4, 1, 1), None
    )
    v = network(torch.arange(4.0)[:, None])[1].tolist()
    expected = [1 + v[1] / 2 - v[0], 1 + v[2] / 2 - v[1], 1 + (not dies) * v[3] / 2 - v[2], 1 + v[1] / 2 - v[0]]
    assert rollout.columns["advantage"][:, 0] == pytest.approx(expected, abs=1e-5)
    assert rollout.returns.tolist() == [3]


@pytest.mark.parametrize(
    ("name", "kwargs", "cause"),
    [
        ("Clock-v0", {"drift": True}, "not deterministic"),
        ("Pendulum-v1", {}, "needs a Discrete"),
        ("Cartpole-v1", {}, "Did you mean"),
    ],
)
def test_what_cannot_be_trained_is_refused(name, kwargs, cause):
    with pytest.raises(InputError, match=cause):
        Gymnasium(name, kwargs=kwargs)


def test_a_level_is_gymnasiums_own_episode_for_that_seed():
    (episode,) = bimpala.envs.play(MLP(4, actions=2), [7], env=Gymnasium())
    raw = gymnasium.make("CartPole-v1")
    seen = [raw.reset(seed=7)[0], *(raw.step(int(action))[0] for action in episode.actions)]
    assert np.array_equal(episode.frames, seen[:-1]) and not episode.solved


def test_a_behaviour_over_some_steps_is_replayed_although_every_layer_is_recorded(train):
    run = Run(train("--tape.every=1", base=CARTPOLE))
    frames = run.env.make_level(1).frame[None]
    question = dual.behaviour(run.agent(), frames, lambda logits, value: value)
    (early,) = dual.attribute(run, question, steps=(0, 128), top=1)
    earlier = run.agent()
    earlier.load_state_dict(Snapshot(Experience(run), 2).weights)
    assert (early.samples, early.coverage.last) == (128, 128)
    assert early.base + early.table()["score"].sum() == pytest.approx(earlier(frames)[1].item(), abs=1e-4)


@pytest.mark.slow
def test_cartpole_resumes_exactly_and_every_command_works_on_it(cli, train, blank_figures):
    run, half = train(base=CARTPOLE), train("--trainer.max_epochs=2", base=CARTPOLE)
    cli.text("fit", "--resume", half, "--trainer.max_epochs=4")
    assert same_weights(run, half)
    run = Run(shutil.copytree(run, "run"))
    question = dual.decision(run.agent(), run.env.make_level(1).frame, site="network")
    (answer,) = dual.attribute(run, question, replay=True, top=1)
    assert answer.residual < 1e-2 and answer.drift == 0 and answer.supporting[0].frame.shape == (4,)
    assert cli.json("evaluate", run, "--levels=2")["environment"] == "CartPole-v1"
    assert cli.json("attribute", run, "--top=1")["residual"] < 1e-2
    with blank_figures.painted():
        spectrum = cli.json("decompose", run, "--action=1", "--levels=2", "--top=5")
    frame = run.env.make_level(1).frame
    terms = spectrum["values"] @ (np.array(spectrum["eigenvectors"]) @ frame + spectrum["offsets"]) ** 2
    assert terms == pytest.approx((run.agent()(frame[None])[0] - run.agent().logits.bias)[0, 1].item(), abs=1e-5)
    cut = cli.json("ablate", run, "--levels=1", "--keep=1", "--no_control")
    assert (cut["basis"], cut["max_steps"]) == ("actions", 12)  # its own timeout
    assert "bring frames and labels" in cli.refusal("probe", run, "--env=bimpala.envs.Gymnasium")
    assert cli.json("report", run, "--level=1", "--max_steps=2")["training_frames"] > 0


def test_a_network_that_does_not_fit_leaves_its_folder_free(cli):
    assert "4 inputs" in cli.refusal("fit", *CARTPOLE, "--data.env.id=Acrobot-v1", "--run_dir=run")
    assert not Run("run", check=False).exists()


def test_a_stored_environment_never_imports(tmp_path):
    for options in ('{"id": "this:CartPole-v1"}', '{"id": "CartPole-v1", "wrappers": ["this.Wrapper"]}'):
        agent = MLP(4, actions=2)
        agent.origin = bimpala.nn.Origin.from_stored({"gymnasium_options": options})
        with pytest.raises(InputError, match="needs imports"):
            bimpala.envs.evaluate(agent)


def test_the_id_that_allows_an_import_keeps_the_runs_other_settings():
    id = "gymnasium.envs:CartPole-v1"
    agent = MLP(4, actions=2)
    agent.origin = Origin(Gymnasium(id, kwargs={"max_episode_steps": 3}).as_task())
    with pytest.raises(InputError, match=f"--env {id}"):
        bimpala.envs.evaluate(agent, levels=2)
    assert bimpala.envs.evaluate(agent, levels=2, env=id).mean_steps.mean == 3
    assert bimpala.envs.evaluate(agent, levels=2, env="CartPole-v1").mean_steps.mean > 3


def test_procgen_passes_gymnasiums_own_check():
    env = ProcGen("heist").gymnasium(max_episode_steps=2)
    check_env(env, skip_render_check=True)
    env.reset(seed=1)
    assert [env.step(4)[3] for _ in range(2)] == [False, True]
