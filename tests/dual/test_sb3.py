"""Recording Stable-Baselines3, and opening what it saves."""

import copy
import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize
from torch import nn

import bimpala
from bimpala import InputError, dual
from bimpala.dual import sb3

SMALL = {"net_arch": [8]}


class Pictures(gym.Env):
    action_space = gym.spaces.Discrete(3)
    observation_space = gym.spaces.Box(0, 255, (36, 40, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = int(self.np_random.integers(3))
        return self.see(), {}

    def see(self):
        return self.np_random.integers(256, size=(36, 40, 3), dtype=np.uint8)

    def step(self, action):
        return self.see(), float(action == self.level), bool(action), False, {"level": self.level}


class Logged(gym.Wrapper):
    """Keeps each episode's observations and actions."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def reset(self, **options):
        self.seen, info = self.env.reset(**options)
        self.count = 0
        return self.seen, info

    def step(self, action):
        self.steps.append((self.seen, int(action), self.count))
        self.seen, *rest = self.env.step(action)
        self.count += 1
        return self.seen, *rest


class Own(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.layer = nn.Linear(4, 6)

    def forward(self, x):
        return self.layer(x).sin()


def cartpole(kind, **options):
    env = make_vec_env("CartPole-v1", 2, seed=0, wrapper_class=Logged, env_kwargs={"max_episode_steps": 11})
    own = {"n_steps": 16, "batch_size": 12, "n_epochs": 2} if kind is PPO else {"n_steps": 8}
    return kind("MlpPolicy", env, seed=0, device="cpu", **own, **{"policy_kwargs": dict(SMALL)} | options)


def second_action(logits, value):
    return logits.softmax(1)[:, 1]


def observations(env, count=5):
    env.observation_space.seed(0)
    return np.stack([env.observation_space.sample() for _ in range(count)])


def assert_same_policy(agent, model, frames):
    given = model.policy.obs_to_tensor(frames)[0]
    logits, value = agent(frames)
    torch.testing.assert_close(logits.softmax(1), model.policy.get_distribution(given).distribution.probs)
    torch.testing.assert_close(value, model.policy.predict_values(given)[:, 0])


@pytest.mark.filterwarnings("error:.*(unattributed|scores miss)")
@pytest.mark.parametrize("kind", [PPO, A2C])
def test_training_is_unchanged_and_each_sample_is_the_step_that_the_environment_saw(tmp_path, kind):
    unwatched = cartpole(kind).learn(32).learn(32, reset_num_timesteps=False)
    recorder = sb3.Recorder(tmp_path, observations=True)
    model = cartpole(kind).learn(32, callback=recorder).learn(32, callback=recorder, reset_num_timesteps=False)
    assert all(a.equal(b) for a, b in zip(model.policy.parameters(), unwatched.policy.parameters(), strict=True))

    steps = [step for both in zip(*model.env.get_attr("steps"), strict=True) for step in both]
    seen, actions, counts = (np.array(column) for column in zip(*steps, strict=True))
    agent = bimpala.load(tmp_path)
    assert_same_policy(agent, model, seen)
    (answer,) = dual.attribute(tmp_path, dual.behaviour(agent, seen, second_action))
    assert answer.residual < 1e-2 and len(answer.totals["layer"]) == 4
    samples = answer.table("sample")
    assert samples["action"].tolist() == actions.tolist() and samples["episode_step"].tolist() == counts.tolist()
    assert all(np.array_equal(sample.frame, seen[sample.id]) for sample in answer.supporting)
    steps = dual.training_steps(tmp_path)[:64]
    assert np.array_equal(steps.filter(like="obs_"), seen) and steps.equals(samples[steps.columns])
    for found in answer.kinds(by="sample").itertuples():
        assert samples.query(found.kind)["score"].sum() == pytest.approx(found.score)
    assert answer.sources is None and answer.table("time")["score"].sum() == pytest.approx(answer.attributed)
    episodes = answer.table("episode")
    assert episodes["episode"].tolist() == np.flatnonzero(counts == 0).tolist()
    assert episodes["return"].tolist() == episodes["samples"].tolist() and episodes["samples"].max() == 11


def test_a_samples_score_is_its_own(tmp_path):
    """With one step of RMSprop, the score for an action's bias goes as advantage × (taken − probability)."""
    cartpole(A2C).learn(16, callback=sb3.Recorder(tmp_path, layers="logits"))
    agent = bimpala.load(tmp_path)
    nn.init.zeros_(agent.actor[0].bias)  # so that only the head's bias acts on an observation of zeros
    (answer,) = dual.attribute(tmp_path, dual.decision(agent, np.zeros(4, np.float32), action=1))
    samples = answer.table("sample")
    np.testing.assert_allclose(
        samples["score"] / samples["score"].abs().sum(),
        (expected := samples["advantage"] * (samples["action"] - 0.5)) / expected.abs().sum(),
        atol=1e-3,
    )


def test_a_cnn_policy_is_recorded_with_its_levels_and_frames(tmp_path):
    options = {
        "n_steps": 8,
        "batch_size": 8,
        "n_epochs": 2,
        "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}},
    }
    model = PPO("CnnPolicy", Pictures(), seed=0, device="cpu", **options)
    model.learn(16, callback=sb3.Recorder(tmp_path, info="level", observations=True))
    question = dual.behaviour(bimpala.load(tmp_path), observations(Pictures()), second_action)
    (answer,) = dual.attribute(tmp_path, question)
    assert answer.residual < 1e-2 and len(answer.totals["layer"]) == 6
    samples = answer.table("sample")
    assert samples["reward"].tolist() == (samples["action"] == samples["level"]).tolist()
    assert answer.table("level")["samples"].sum() == 16 and answer.supporting[0].frame.shape == (36, 40, 3)


class Telling(gym.Wrapper):
    """Its `info` has the count of steps, and late in the run a word at each episode's second step."""

    total = 0

    def reset(self, **options):
        self.count = 0
        return self.env.reset(**options)[0], {"count": 0}

    def step(self, action):
        *outcome, _ = self.env.step(action)
        self.count += 1
        self.total += 1
        return *outcome, {"count": self.count} | ({"word": "two"} if self.count == 2 and self.total > 8 else {})


def test_a_sample_has_the_facts_of_its_step(tmp_path):
    env = make_vec_env("CartPole-v1", 2, seed=0, wrapper_class=Telling, env_kwargs={"max_episode_steps": 3})
    A2C("MlpPolicy", VecNormalize(env), n_steps=4, policy_kwargs=dict(SMALL)).learn(32, callback=sb3.Recorder(tmp_path))
    samples = answer_in(tmp_path).table("sample")
    step = samples["episode_step"]
    assert samples["count"].equals(step) and samples["next_count"].equals(step + 1)
    assert samples["ended"].equals(step == 2) and samples["timed_out"].equals(step == 2)
    assert (samples["next_word"] == "two").equals((step == 1) & (samples["sample"] >= 16))
    assert (samples["obs_0"][step == 0].abs() < 0.05).all() and "solved" not in samples


def test_a_features_extractor_of_ones_own_is_recorded_but_its_zip_is_refused(tmp_path):
    model = cartpole(PPO, policy_kwargs=SMALL | {"features_extractor_class": Own})
    model.learn(32, callback=sb3.Recorder(tmp_path)).save(tmp_path / "model.zip")
    with pytest.raises(InputError, match=r"extractor of its own, Own.*agent_of"):
        bimpala.load(tmp_path / "model.zip")
    agent = sb3.agent_of(PPO.load(tmp_path / "model.zip", device="cpu"))
    (answer,) = dual.attribute(tmp_path, dual.behaviour(agent, torch.eye(4), second_action))
    assert answer.residual < 1e-2 and "features.layer" in answer.totals["layer"]


@pytest.mark.parametrize(
    ("policy", "env", "options"),
    [
        ("MlpPolicy", "CartPole-v1", {}),
        ("MlpPolicy", "Acrobot-v1", {"activation_fn": nn.ReLU, "net_arch": {"pi": [], "vf": [5, 6]}}),
        ("MlpPolicy", "FrozenLake-v1", SMALL | {"share_features_extractor": False}),
        ("MlpPolicy", Pictures, SMALL),
        ("CnnPolicy", Pictures, {}),
        ("CnnPolicy", Pictures, SMALL | {"share_features_extractor": False, "normalize_images": False}),
    ],
)
def test_a_zip_computes_what_its_model_does(tmp_path, policy, env, options):
    env = gym.make(env) if isinstance(env, str) else env()
    model = A2C(policy, env, seed=0, device="cpu", policy_kwargs=dict(options))
    nn.init.normal_(model.policy.action_net.weight, std=0.1)
    model.save(tmp_path / "model.zip")
    bimpala.save(bimpala.load(tmp_path / "model.zip"), tmp_path / "a.safetensors")
    bimpala.save(sb3.agent_of(model), tmp_path / "b.safetensors")
    env.reset(seed=0)
    frames = np.stack([env.step(i % 2 + 1 if env.action_space.n > 2 else 0)[0] for i in range(4)])
    for file in ("model.zip", "a.safetensors", "b.safetensors"):
        assert_same_policy(bimpala.load(tmp_path / file), model, frames)


def test_commands_open_a_zip_and_a_recorded_run(cli):
    cartpole(A2C).learn(32, callback=sb3.Recorder("run")).save("model.zip")
    env = "--env=bimpala.envs.Gymnasium"
    played = [cli.json("evaluate", agent, env, "--levels=2")["mean_return"] for agent in ("model.zip", "run")]
    assert played[0] == played[1] > 0
    asked = cli.json("attribute", "run", env, "--site=network", "--table=episodes.csv", "--by=episode", "--top=1")
    assert asked["residual"] < 1e-2 and asked["samples"] == 32
    assert "None" not in cli.text("attribute", "run", env, "--top=1")


def test_the_pickles_in_a_zip_are_never_read(tmp_path):
    model = cartpole(A2C)
    model.save(tmp_path / "model.zip")
    with zipfile.ZipFile(tmp_path / "model.zip") as source, zipfile.ZipFile(tmp_path / "bare.zip", "w") as bare:
        data = json.loads(source.read("data"))
        assert sum(isinstance(item, dict) and bool(item.pop(":serialized:", 0)) for item in data.values()) > 3
        bare.writestr("data", json.dumps(data))
        bare.writestr("policy.pth", source.read("policy.pth"))
    assert_same_policy(bimpala.load(tmp_path / "bare.zip"), model, np.eye(4, dtype=np.float32))


class Sharpened(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent):
        return self.action_dist.proba_distribution(action_logits=50 * self.action_net(latent))


@pytest.mark.parametrize(
    ("make", "saved", "live"),
    [
        (lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=9), "not an actor and a critic", "only PPO and A2C"),
        (lambda: A2C("MlpPolicy", "Pendulum-v1"), "Box actions", "only Discrete"),
        (lambda: A2C(Sharpened, "CartPole-v1"), "policy class of its own", "does not compute"),
    ],
)
def test_other_models_are_refused_for_their_true_cause(tmp_path, make, saved, live):
    model = make()
    model.save(tmp_path / "model.zip")
    with pytest.raises(InputError, match=saved):
        bimpala.load(tmp_path / "model.zip")
    with pytest.raises(InputError, match=live):
        model.learn(5, callback=sb3.Recorder(tmp_path))


def test_the_agent_of_normalised_training_takes_raw_observations_and_the_history_keeps_them(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1", seed=0, wrapper_class=Logged))
    model = A2C("MlpPolicy", env, policy_kwargs=dict(SMALL))
    model.learn(10, callback=sb3.Recorder(tmp_path, layers=["logits"], observations=True)).save(tmp_path / "model.zip")
    seen = np.array([step[0] for step in env.get_attr("steps")[0]])
    values = model.policy.predict_values(torch.from_numpy(env.normalize_obs(seen)))[:, 0]
    agent = bimpala.load(tmp_path)
    torch.testing.assert_close(agent(seen)[1], values)
    (answer,) = dual.attribute(tmp_path, dual.decision(agent, seen[0]))
    assert set(answer.table("sample")["reward"]) == {1}
    assert all(np.array_equal(sample.frame, seen[sample.id]) for sample in answer.attended)

    with pytest.raises(InputError, match=r"VecNormalize\.load"):
        sb3.agent_of(A2C.load(tmp_path / "model.zip"))
    env.save(tmp_path / "statistics.pkl")
    again = VecNormalize.load(tmp_path / "statistics.pkl", make_vec_env("CartPole-v1"))
    torch.testing.assert_close(sb3.agent_of(A2C.load(tmp_path / "model.zip", env=again))(seen)[1], values)


@pytest.mark.parametrize(
    ("wrap", "inner", "cause"),
    [
        (lambda env: VecFrameStack(VecNormalize(env), 2), None, "VecFrameStack may change"),
        (lambda env: VecNormalize(VecNormalize(env), norm_obs=False), None, "several VecNormalize"),
        (lambda env: env, gym.wrappers.NormalizeObservation, "use VecNormalize"),
    ],
)
def test_statistics_that_an_agent_cannot_keep_are_refused(wrap, inner, cause):
    with pytest.raises(InputError, match=cause):
        sb3.agent_of(A2C("MlpPolicy", wrap(make_vec_env("CartPole-v1", wrapper_class=inner))))


@pytest.mark.filterwarnings("ignore:.*Monitor")
def test_an_agent_of_stacked_frames_plays_under_gymnasiums_stack_as_in_training(tmp_path):
    env = VecMonitor(VecNormalize(VecFrameStack(make_vec_env("CartPole-v1"), 2)))
    model = A2C("MlpPolicy", env, seed=0, policy_kwargs=dict(SMALL)).learn(10, callback=sb3.Recorder(tmp_path))
    with pytest.raises(InputError, match=r"shape \[8\], not \[4\]"):
        bimpala.envs.play(bimpala.load(tmp_path), [3], env="CartPole-v1")

    stacked = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2, padding_type="zero")
    (episode,) = bimpala.envs.play(
        bimpala.load(tmp_path), [3], env=gym.wrappers.FlattenObservation(stacked), greedy=True
    )
    env.venv.training = False
    env.seed(3)
    seen = env.reset()
    for frame, action in zip(episode.frames, episode.actions, strict=True):
        assert np.array_equal(env.get_original_obs()[0], frame) and model.predict(seen, deterministic=True)[0] == action
        seen = env.step(action[None])[0]


class Stop(BaseCallback):
    def __init__(self, calls, error=None):
        super().__init__()
        self.calls = calls
        self.error = error

    def _on_step(self):
        if self.n_calls == self.calls and self.error:
            raise self.error
        return self.n_calls != self.calls


def answer_in(folder):
    return dual.attribute(folder, dual.decision(bimpala.load(folder), np.ones(4, np.float32)))[0]


def test_ctrl_c_saves_the_history_and_ends_the_recording(tmp_path):
    model = cartpole(A2C)
    attributes = set(vars(model))
    with pytest.raises(KeyboardInterrupt):
        model.learn(99, callback=[sb3.Recorder(tmp_path), Stop(20, KeyboardInterrupt)])
    assert set(vars(model)) - attributes <= {"_logger"}
    model.learn(32, reset_num_timesteps=False)
    answer = answer_in(tmp_path)
    assert (answer.coverage.last, answer.samples) == (2, 32)


def test_a_learn_that_never_began_leaves_its_folder_to_the_next(tmp_path):
    class Early(Stop):
        def _on_training_start(self):
            raise KeyboardInterrupt

    model = cartpole(A2C)
    with pytest.raises(KeyboardInterrupt):
        model.learn(16, callback=[sb3.Recorder(tmp_path), Early(0)])
    model.learn(16, callback=sb3.Recorder(tmp_path))
    assert answer_in(tmp_path).samples == 16


def test_a_copy_of_a_recorded_model_trains_apart_from_the_history(tmp_path):
    class Copies(BaseCallback):
        def _on_step(self):
            if self.n_calls == 9:
                copy.deepcopy(self.model).learn(16).save(tmp_path / "copy.zip")
            return True

    cartpole(A2C).learn(32, callback=[sb3.Recorder(tmp_path), Copies()])
    answer = answer_in(tmp_path)
    assert (answer.coverage.last, answer.samples) == (2, 32) and answer.residual < 1e-3


@pytest.mark.parametrize("stop", [19, 22])
def test_episodes_stay_true_when_a_rollout_is_stopped_or_an_epoch_ends_early(tmp_path, stop):
    model = cartpole(PPO, target_kl=1e-9, learning_rate=0.1)
    recorder = sb3.Recorder(tmp_path)
    model.learn(99, callback=[recorder, Stop(stop)]).learn(32, callback=recorder, reset_num_timesteps=False)
    counts = np.array([[step[2] for step in steps] for steps in model.env.get_attr("steps")]).T
    episodes = np.maximum.accumulate(np.where(counts == 0, np.arange(counts.size).reshape(-1, 2), 0)).flatten()
    answer = answer_in(tmp_path)
    samples = answer.table("sample")
    assert len(samples) < 64 and samples["episode"].tolist() == episodes[samples["sample"]].tolist()
    table = answer.table("episode")
    assert table["return"].tolist() == np.bincount(episodes)[table["episode"]].tolist()


def test_a_model_loaded_from_a_checkpoint_goes_on_with_its_history(tmp_path):
    cartpole(A2C).learn(48, callback=[sb3.Recorder(tmp_path / "run"), CheckpointCallback(20, tmp_path)])
    model = A2C.load(tmp_path / "rl_model_40_steps.zip", env=make_vec_env("CartPole-v1", 2))
    with pytest.raises(InputError, match="resume=True"):
        model.learn(16, callback=sb3.Recorder(tmp_path / "run"), reset_num_timesteps=False)
    model.learn(16, callback=sb3.Recorder(tmp_path / "run", resume=True), reset_num_timesteps=False)
    answer = answer_in(tmp_path / "run")
    assert answer.table("sample")["sample"].tolist() == list(range(48)) and answer.residual < 1e-3


def test_a_compiled_policy_is_an_agent_and_keeps_its_modes():
    model = cartpole(A2C)
    model.policy.value_net.eval()
    model.policy = torch.compile(model.policy, backend="eager")
    assert_same_policy(sb3.agent_of(model), model, np.eye(4, dtype=np.float32))
    assert model.policy.action_net.training and not model.policy.value_net.training
