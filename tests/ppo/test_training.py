import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from plugins import Colours, Corridor, MeanColour
from training import events, same_weights

import bimpala
from bimpala import Agent, InputError
from bimpala.envs import ProcGen, evaluate
from bimpala.ppo import PPO, Rollouts

SMALL = {"num_envs": 4, "rollout_steps": 8, "minibatch_size": 16, "passes": 2}


class Watch(Callback):
    def __init__(self):
        self.batches, self.log_ratios = [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            log_probs = module.network(batch["frames"])[0].log_softmax(1)
        self.log_ratios.append(float((log_probs[range(16), batch["action"].long()] - batch["log_prob"]).abs().max()))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a Trainer's run is in the working folder


def fit(network, data, total_steps, *callbacks, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(accelerator="cpu", max_epochs=-1, callbacks=list(callbacks), **quiet, **options)
    trainer.fit(PPO(network, total_steps=total_steps), datamodule=data)
    return trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_first_minibatch_of_each_iteration_has_ratio_one(precision):
    network, watch = Agent(channels=2, hidden=8), Watch()
    network.logits.weight.data *= 1000  # so that rounding differently would show
    fit(network, Rollouts(**SMALL), 96, watch, precision=precision, gradient_clip_val=0.5)
    ratios = np.reshape(watch.log_ratios, (3, 4))
    assert ratios[:, 0].max() < 1e-5 < ratios[:, 1:].min()


def test_overlapped_collection_lags_by_exactly_one_update():
    watch, weights = Watch(), []

    class Keep(Callback):
        def on_train_epoch_start(self, trainer, module):
            weights.append({name: weight.clone() for name, weight in module.network.state_dict().items()})

    network = Agent(channels=2, hidden=8)
    fit(network, Rollouts(**SMALL, overlap=True), 128, watch, Keep())
    for iteration, batch in enumerate(watch.batches[::4]):
        network.load_state_dict(weights[max(iteration - 1, 0)])
        torch.testing.assert_close(network(batch["frames"])[1], batch["value"])


def test_each_pass_holds_every_step_of_its_rollout_once():
    watch = Watch()
    fit(Agent(channels=2, hidden=8), Rollouts(**SMALL), 64, watch)
    passes = torch.cat([batch["id"] for batch in watch.batches]).view(4, 32)
    assert passes.sort().values.tolist() == [list(range(32))] * 2 + [list(range(32, 64))] * 2
    assert not torch.equal(passes[0], passes[1])


def test_ppo_learns_a_trivial_task(train):
    network = ["--model.network=plugins.MeanColour", "--data.env=plugins.Colours", "--recorder.layers=[logits]"]
    run = train(*network, "--total_steps=1280", "--optimizer.lr=0.1")
    returns = [event.value for event in events(run).Scalars("charts/episodic_return")]
    assert returns[0] < 0.5 and returns[-1] > 0.9
    assert evaluate(bimpala.load(run, into=MeanColour()), levels=9, greedy=True, env=Colours()).solved.mean == 1
    with pytest.raises(InputError, match="name its class with --into"):
        bimpala.load(run)


@pytest.mark.pinned
def test_advantages_and_logged_values_equal_a_hand_calculation_on_a_task_of_several_steps():
    class Constant(MeanColour):
        def forward(self, frames):
            logits, value = super().forward(frames)
            return 0 * logits, 0 * value + 0.5

    watch, data = Watch(), Rollouts(Corridor(), **SMALL, gamma=0.9, gae_lambda=0.5, scale_rewards=False)
    trainer = fit(Constant(), data, 32, watch)
    # Episodes have three steps, with a reward of 2 for the last. The rollout stops two steps into the third.
    early, last = 0.9 * 0.5 - 0.5, 2 - 0.5
    episode = [early + 0.45 * (early + 0.45 * last), early + 0.45 * last, last]
    expected = np.array([*episode, *episode, early + 0.45 * early, early])
    for batch in watch.batches:
        np.testing.assert_allclose(batch["advantage"], expected[batch["id"] // 4], rtol=1e-6)
    logged = {tag: curve.values.item() for tag, curve in trainer.lightning_module.run.curves.items()}
    by_hand = {"charts/episodic_return": 2, "charts/episodic_length": 3, "charts/learning_rate": 5e-4}
    by_hand |= {"losses/entropy": np.log(3), "losses/value_loss": np.mean(expected**2) / 2, "losses/policy_loss": 0}
    by_hand |= {"losses/approx_kl": 0, "losses/clipfrac": 0, "losses/unexplained_variance": 1}
    assert {tag: logged[tag] for tag in by_hand} == pytest.approx(by_hand, abs=1e-6)


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.slow
def test_the_seed_alone_decides_the_weights(train):
    first = train()
    assert same_weights(first, train("--data.workers=2", "--recorder=null", "--tape=null", "--held_out.levels=2"))
    assert not same_weights(first, train("--seed_everything=2"))


def test_a_network_that_does_not_fit_the_environment_is_refused():
    with pytest.raises(InputError, match="returns 3 logits, but the task has 15 actions"):
        fit(MeanColour(), Rollouts(ProcGen(), **SMALL), 32)


def test_the_rate_falls_linearly_unless_a_scheduler_is_given(train):
    def rates(*options):
        return [event.value for event in events(train("--model.anneal=true", *options)).Scalars("charts/learning_rate")]

    assert rates() == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert rates("--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.1") == pytest.approx([1e-3, 1e-4, 1e-5, 1e-6])
