"""Zips as other releases and libraries write them, and the statistics of VecNormalize."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import bimpala
from bimpala import InputError

FRAMES = np.float32([[0, 0, 0, 0], [0.02, -0.3, 0.1, 0.5], [9, 9, -9, -9]])
STORED = Path(__file__).parents[1] / "stored"


def model_of(env):
    return A2C("MlpPolicy", env, seed=0, device="cpu", policy_kwargs={"net_arch": [3]})


def values(model, frames):
    return model.policy.predict_values(torch.from_numpy(frames))[:, 0]


@pytest.fixture(scope="module")
def plain():
    return model_of("CartPole-v1")


def rewritten(model, path, change):
    model.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        data = json.loads(old.read("data"))
        weights = model.policy.state_dict()
        change(data, weights)
        torch.save(weights, content := io.BytesIO())
        new.writestr("data", json.dumps(data))
        new.writestr("policy.pth", content.getvalue())
    return path


def test_an_old_zip_opens_with_its_shared_layers(plain, tmp_path):
    shared = torch.nn.Linear(4, 4)

    def make_old(data, weights):
        data["observation_space"]["shape"] = data["observation_space"].pop("_shape")
        data["action_space"] = {":type:": "<class 'gym.spaces.discrete.Discrete'>", "n": 2, "shape": []}
        weights.update({f"mlp_extractor.shared_net.0.{name}": x for name, x in shared.state_dict().items()})

    agent = bimpala.load(rewritten(plain, tmp_path / "old.zip", make_old))
    inner = shared(torch.from_numpy(FRAMES)).tanh().detach().numpy()
    torch.testing.assert_close(agent(FRAMES)[1], values(plain, inner))


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("policy_class", {"__module__": "sb3_contrib.common.maskable.policies"}, "action masks.*not supported$"),
        ("action_space", {"start": "-1"}, "`start` is not 0"),
    ],
)
def test_a_zip_that_would_play_otherwise_here_is_refused(plain, tmp_path, key, change, cause):
    with pytest.raises(InputError, match=cause):
        bimpala.load(rewritten(plain, tmp_path / "m.zip", lambda data, _: data[key].update(change)))


def test_data_that_is_nested_without_end_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("data", "[" * 200_000)
        archive.writestr("policy.pth", "")
    with pytest.raises(InputError, match="nested too deeply"):
        bimpala.load(tmp_path / "m.zip")


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize(("protocol", "observations"), [(3, True), (4, True), (5, True), (4, False)])
def test_a_normalised_model_needs_its_statistics_and_then_keeps_them(cli, protocol, observations):
    env = VecNormalize(make_vec_env("CartPole-v1", seed=0), norm_obs=observations, clip_obs=4)
    model = model_of(env).learn(10)
    model.save("m.zip")
    with pytest.raises(InputError, match=r"VecNormalize\.save wrote at .*m/vecnormalize\.pkl"):
        bimpala.load("m.zip")

    env.trap = Trap()
    Path("m").mkdir()
    Path("m/vecnormalize.pkl").write_bytes(pickle.dumps(env, protocol))
    bimpala.save(bimpala.load("m.zip"), "a.safetensors")
    torch.testing.assert_close(bimpala.load("a.safetensors")(FRAMES)[1], values(model, env.normalize_obs(FRAMES)))
    assert not Path("sprung").exists()


def test_frames_that_were_stacked_after_they_were_normalised_are_refused(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model_of(VecFrameStack(env, 2)).learn(5).save(tmp_path / "m.zip")
    (tmp_path / "m").mkdir()
    env.save(tmp_path / "m" / "vecnormalize.pkl")
    with pytest.raises(InputError, match="stacked after VecNormalize"):
        bimpala.load(tmp_path / "m.zip")


def test_a_stored_agent_normalises_as_it_did():
    agent = bimpala.load(STORED / "agents" / "normalised.safetensors")
    assert agent(FRAMES)[1].tolist() == pytest.approx([-0.555714, -1.004476, 0.584472], abs=1e-5)
