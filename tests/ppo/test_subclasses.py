"""What users change in PPO, and scripts as they write them."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from plugins import Colours, MeanColour

from bimpala import Agent, InputError, dual
from bimpala.hardware.tf32 import TF32
from bimpala.ppo import PPO, Rollouts
from bimpala.ppo.actor import graph_obstacle

pytestmark = pytest.mark.usefixtures("cli")


def fit(module, *callbacks):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(accelerator="cpu", default_root_dir="run", callbacks=[dual.Tape(), *callbacks], **quiet)
    trainer.fit(module, Rollouts(Colours(), num_envs=4, rollout_steps=4, minibatch_size=16, passes=1))
    return module


def replay(trained, **options):
    question = dual.decision(trained.network, Colours().make_level(1).frame)
    return dual.attribute(trained.run, question, replay=True, env=Colours(), **options)[0]


def test_the_settings_are_attributes():
    module = PPO(MeanColour(), total_steps=32)
    module.value_weight = 0
    before = module.network.value.weight.clone()
    assert fit(module).network.value.weight.equal(before) and replay(module).drift == 0
    assert module.run.settings["model.value_weight"] == 0
    assert PPO.load_from_checkpoint(module.run.checkpoint, network=MeanColour()).value_weight == 0


def test_a_subclass_may_not_change_the_policy_outside_its_network():
    class Sharper(PPO):
        def forward(self, frames):
            logits, value = self.network(frames)
            return 30 * logits, value

    with pytest.raises(InputError, match="into the network's own `forward`"):
        fit(Sharper(MeanColour(), total_steps=16))
    assert not Path("run").exists()


def test_a_subclass_may_add_callbacks_but_not_drop_those_of_a_run():
    class More(PPO):
        def configure_callbacks(self):
            return [*super().configure_callbacks(), Callback()]

    class Only(PPO):
        def configure_callbacks(self):
            return [Callback()]

    with pytest.raises(InputError, match=r"super\(\).configure_callbacks"):
        fit(Only(MeanColour(), total_steps=16))
    assert fit(More(MeanColour(), total_steps=16)).run.checkpoint.exists()


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad"])
def test_a_replay_that_differs_at_all_is_refused_whichever_hook_made_it_so(hook):
    def nudge(self, *_):
        self.entropy_weight += 1e-4

    module = fit(type("Nudged", (PPO,), {hook: nudge})(MeanColour(), total_steps=48))
    with pytest.raises(InputError, match="a method of Nudged"):
        replay(module)


def test_the_rounding_of_matrix_products_is_taped_and_replayed():
    seen = []

    class Looks(PPO):
        def extra_loss(self, batch, logits, value):
            seen.append(TF32.current().matmul)
            return 0 * value

    with TF32(matmul="high").applied():
        module = fit(Looks(MeanColour(), total_steps=16), dual.Recorder(["logits"]))
    seen.clear()
    assert replay(module, module=module).drift == 0 and set(seen) == {"high"} and TF32.current().matmul == "highest"


@pytest.mark.slow
def test_a_loss_term_that_follows_the_steps_is_not_compiled_again(monkeypatch):
    graphs = []
    counts = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    class Fading(PPO):
        def extra_loss(self, batch, logits, value):
            counts.append(len(graphs))
            return value.square() * max(0, 1 - self.env_steps / 1000)

    counting = partial(torch.compile, backend=backend, dynamic=False)
    monkeypatch.setattr(torch, "compile", lambda function, **_: counting(function))
    monkeypatch.setattr("bimpala.ppo.run_module.check_compiler", lambda _: None)  # this backend needs none
    assert fit(Fading(MeanColour(), total_steps=64, compile=True)).run.curves["losses/extra_loss"].values.min() > 0
    assert 0 < counts[1] == counts[3] == len(graphs)


@pytest.mark.parametrize(
    "habit",
    [
        lambda x: torch.distributions.Categorical(logits=x, validate_args=True).logits,
        lambda x: x[x > 0],
        lambda x: x * x.max().item(),
    ],
)
def test_a_network_that_waits_for_the_host_is_kept_out_of_a_cuda_graph(habit):
    frames = torch.zeros(2, 64, 64, 3, dtype=torch.uint8)
    agent = Agent(channels=2, hidden=4, whiten=True, normalise=True)
    assert graph_obstacle(agent, frames) is None
    agent.register_forward_hook(lambda _, __, outputs: (habit(outputs[0]), outputs[1]))
    assert "needs the host" in graph_obstacle(agent, frames)


SCRIPT = """
import copy
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
from bimpala import envs
from bimpala.envs.vector import VectorEnv

open("ran", "a").write("once")


class Pole(CartPoleEnv):
    pass


class Mine(envs.Gymnasium):
    pass


class Doubled(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return 2 * observation


gymnasium.register("OwnPole-v0", "__main__:Pole", max_episode_steps=9)
games = [VectorEnv(Mine("OwnPole-v0", wrappers=["__main__.Doubled"]), [1, 2], workers=workers) for workers in (0, 1)]
for each in games:
    each.step([0, 1])
    each.close()
copied = copy.deepcopy(Mine("OwnPole-v0", wrappers=["__main__.Doubled"]))
assert copied.as_task().init_args["wrappers"] == ["__main__.Doubled"]
gymnasium.registry.pop("OwnPole-v0")
"""


def test_a_script_needs_no_main_guard_and_its_own_classes_reach_the_workers():
    Path("script.py").write_text(SCRIPT)
    alone, spread = runpy.run_path("script.py", run_name="__main__")["games"]
    assert alone.frames.any() and (alone.frames == spread.frames).all() and Path("ran").read_text() == "once"
