"""Each reward's share of an answer."""

import copy

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from tasks import Button
from torch import nn
from training import start

import bimpala
from bimpala import InputError, dual
from bimpala.dual.replay import rewards as taped_rewards
from bimpala.dual.replay.history import Replayed
from bimpala.ppo import PPO, Rollouts, collect, learn

pytestmark = pytest.mark.usefixtures("cli")
GAMMA, LAMBDA, STEPS, GAMES = 0.9, 0.8, 8, 4
FRAMES = torch.tensor([[0.0, 0.0], [0.3, 0.5], [0.7, 0.2]])


class Net(nn.Module):
    """Its logits are linear in the trunk's weights, so a behaviour that is linear in them has one gradient."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(2, 8)
        self.logits = nn.Linear(8, 3)
        self.value = nn.Linear(8, 1)

    def forward(self, frames):
        hidden = self.trunk(frames)
        return self.logits(hidden), self.value(hidden.tanh())[:, 0]


class Fast(PPO):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)  # so that many ratios are clipped


class Watch(Callback):
    """Keeps each step's network and batch, and what the optimiser made of its gradient."""

    def __init__(self):
        self.steps = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.steps.append({"network": copy.deepcopy(module.network), "batch": batch})

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.norm = module.network.trunk.weight.grad.norm().item()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        trunk = module.network.trunk
        count = len(self.steps)
        variances = [trainer.optimizers[0].state[weight]["exp_avg_sq"] for weight in trunk.parameters()]
        self.steps[-1]["gains"] = [
            0.05 / (1 - 0.9**count) / ((v / (1 - 0.999**count)).sqrt() + 1e-8) for v in variances
        ]
        self.steps[-1]["clip"] = trunk.weight.grad.norm().item() / self.norm


def fit(module, *callbacks, trainer=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, **dict(trainer)}
    sizes = {"num_envs": GAMES, "rollout_steps": STEPS, "minibatch_size": 16, "passes": 3}
    data = Rollouts(Button(), gamma=GAMMA, gae_lambda=LAMBDA, **sizes | options)
    callbacks = [dual.Tape(every=2), *callbacks]
    Trainer(accelerator="cpu", default_root_dir="run", callbacks=callbacks, **quiet).fit(module, data)
    return module


def presses(logits, value):
    return logits.softmax(1)[:, 2]


def ask(trained, measure=presses, site="network", **options):
    question = dual.behaviour(trained.network, FRAMES, measure, site=site)
    return dual.attribute(trained.run, question, replay=True, env=Button(), frames=False, **options)[0]


def closes(answer, rounding=1e-5):
    size = answer.cancellation * abs(answer.attributed)
    credit = answer.table("sample", facts=False)["credit"].sum()
    named = sum(answer.sources.values())
    return abs(named - answer.attributed) < rounding * size and credit == pytest.approx(answer.sources["rewards"])


def change_by_autograd(steps, rollouts, final):
    """The behaviour's change as a function of a factor on each reward and on each other source, differentiated."""
    of_rewards = torch.ones(len(rollouts), STEPS, GAMES, requires_grad=True)
    factors = {name: torch.ones((), requires_grad=True) for name in ("critic", "baseline", "value_loss", "entropy")}
    advantages = []
    for own, (rewards, with_bootstrap, values, ended) in zip(of_rewards, rollouts, strict=True):
        critic = with_bootstrap - rewards + GAMMA * ~ended * values[1:] - values[:-1]
        deltas = own * rewards + factors["critic"] * critic
        later = [torch.zeros(GAMES)]
        for t in reversed(range(STEPS)):
            later.append(deltas[t] + GAMMA * LAMBDA * ~ended[t] * later[-1])
        advantages += later[:0:-1]
    advantages = torch.cat(advantages)

    logits = final(FRAMES)[0]
    slopes = torch.autograd.grad((logits[:, 2] - logits[:, 1]).mean(), list(final.trunk.parameters()))
    momenta = [0, 0]
    change = 0
    for step in steps:
        batch = step["batch"]
        logits, value = step["network"](batch["frames"])
        policy = torch.distributions.Categorical(logits=logits)
        ratio = (policy.log_prob(batch["action"]) - batch["log_prob"]).exp()
        advantage = (advantages[batch["id"]] - factors["baseline"] * batch["advantage"].mean()) / batch[
            "advantage"
        ].std()
        loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        target = batch["value"] + batch["advantage"]
        near = value.clamp(batch["value"] - 0.2, batch["value"] + 0.2)
        loss = loss + factors["value_loss"] * torch.maximum((value - target) ** 2, (near - target) ** 2) / 4
        loss = loss - factors["entropy"] * 0.01 * policy.entropy()
        gradients = torch.autograd.grad(loss.mean(), list(step["network"].trunk.parameters()), create_graph=True)
        momenta = [0.9 * m + 0.1 * step["clip"] * g for m, g in zip(momenta, gradients, strict=True)]
        change = change - sum((s * d * m).sum() for s, d, m in zip(slopes, step["gains"], momenta, strict=True))
    change.backward()
    return of_rewards.grad.flatten().numpy(), {name: factor.grad.item() for name, factor in factors.items()}


@pytest.mark.parametrize(
    "options",
    [{}, {"max_episode_steps": 3, "overlap": True, "without_rewards": "variant == 1 and place_0 == 0"}],
    ids=["plain", "limited and without some rewards"],
)
@pytest.mark.pinned
def test_credit_is_the_derivative_through_the_advantages(monkeypatch, options):
    scaled, rollouts = [], []
    real_scale, real_advantages = collect.RewardScale.__call__, collect.advantages

    def scale(self, rewards, ended):
        scaled.append(real_scale(self, rewards, ended))
        return scaled[-1]

    def advantages(rewards, values, ended, *rest):
        rollouts.append([torch.tensor(x) for x in (np.float32(scaled[-STEPS:]), rewards, values, ended)])
        return real_advantages(rewards, values, ended, *rest)

    for owner in (collect, taped_rewards):
        monkeypatch.setattr(owner, "REWARD_CLIP", 2)  # so that some rewards are clipped
    watch = Watch()
    with monkeypatch.context() as training:
        training.setattr(collect.RewardScale, "__call__", scale)
        training.setattr(collect, "advantages", advantages)
        trained = fit(Fast(Net(), total_steps=128), watch, **options)
    assert np.max(scaled) == 2 and any((rewards != bootstrapped).any() for rewards, bootstrapped, *_ in rollouts)

    answer = ask(trained, lambda logits, value: logits[:, 2] - logits[:, 1], site="trunk")
    credit, others = change_by_autograd(watch.steps, rollouts[:4], trained.network)
    np.testing.assert_allclose(answer.table("sample")["credit"], credit, atol=1e-4 * abs(credit).max())
    assert answer.sources == pytest.approx({"rewards": credit.sum(), **others}, abs=1e-4 * abs(credit).sum())
    assert all(abs(part) > 1e-3 * abs(credit).sum() for name, part in others.items() if name != "entropy")


@pytest.mark.parametrize(
    ("trainer", "options"),
    [({"accumulate_grad_batches": 2}, {"scale_rewards": False}), ({"max_steps": 5}, {"passes": 1})],
    ids=["accumulated", "stopped partway through a pass"],
)
def test_the_sources_of_a_whole_network_add_up_for_each_question_of_a_replay(trainer, options):
    trained = fit(Fast(Net(), total_steps=128), trainer=trainer, **options)
    questions = [dual.behaviour(trained.network, FRAMES, measure) for measure in (presses, lambda _, value: value)]
    questions.append(dual.decision(trained.network, FRAMES[:2], site="network"))
    answers = dual.attribute(trained.run, questions, credit=True, env=Button(), frames=False)
    assert all(map(closes, answers)) and answers[0].sources == pytest.approx(ask(trained).sources)
    assert dual.attribute(trained.run, questions, replay=True, env=Button(), frames=False)[2].sources is None


def test_each_term_of_the_reward_gets_its_share_if_the_terms_add_up():
    table = ask(fit(Fast(Net(), total_steps=128))).table("sample")
    pressed = (table["action"] == 2) & (table["variant"] == 1)
    np.testing.assert_allclose(table["credit_button"], table["credit"].where(pressed, 0))
    np.testing.assert_allclose(table["credit_prize"], table["credit"].where(table["solved"], 0))
    with pytest.raises(InputError, match="do not add up"):
        dual.reward_terms(table.drop(columns="next_reward_terms_prize"))


def test_an_extra_loss_is_a_source_of_its_own():
    class Shy(Fast):
        def extra_loss(self, batch, logits, value):
            return 0.5 * logits.softmax(1)[:, 2] + 0.1 * value**2

    answer = ask(fit(Shy(Net(), total_steps=96)), module=Shy(Net()))
    assert closes(answer) and answer.sources["extra_loss"] < -0.01


def test_an_interrupted_replay_gives_the_same_credit_and_facts(monkeypatch):
    trained = fit(Fast(Net(), total_steps=128))
    unbroken = ask(trained)
    backward = Replayed.backward
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Replayed, "backward", lambda self, segment: backward(self, segment) if segment else 1 / 0)
        ask(trained)
    monkeypatch.setattr(Replayed, "backward", lambda self, segment: 1 / 0 if segment else backward(self, segment))
    resumed = ask(trained)
    assert resumed.sources == unbroken.sources and resumed.table("sample").equals(unbroken.table("sample"))


def test_bfloat16_and_a_gradient_that_many_steps_share_still_add_up():
    trained = fit(Fast(Net(), total_steps=96), trainer={"precision": "bf16-mixed"})
    question = dual.behaviour(trained.network, FRAMES, presses, every=6)
    assert closes(dual.attribute(trained.run, question, env=Button(), frames=False)[0], rounding=2**-8)


@pytest.mark.slow
def test_each_rank_has_its_own_rewards_and_facts(tmp_path):
    sizes = ["--total_steps=192", "--data.num_envs=4", "--data.rollout_steps=8", "--data.minibatch_size=16"]
    task = ["--config=gymnasium", "--data.env.id=tasks:Button-v0", "--held_out=null", "--spectra=null"]
    process = start(tmp_path / "two", *task, *sizes, "--trainer.devices=2")
    err = process.communicate(timeout=600)[1]
    assert process.returncode == 0, err
    question = dual.behaviour(bimpala.load(tmp_path / "two"), FRAMES, presses)
    (answer,) = dual.attribute(tmp_path / "two", question, env=Button(), frames=False)
    steps = answer.table("sample")
    assert closes(answer) and len(steps) == 192 and dual.reward_terms(steps).sum(axis=1).equals(steps["reward"])


class Once(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, gradient: gradient.clone()))


def test_a_network_that_can_be_differentiated_only_once_gets_scores_and_no_credit():
    class Opaque(Net):
        def forward(self, frames):
            hidden = Once.apply(self.trunk(frames))
            return self.logits(hidden), self.value(hidden)[:, 0]

    answer = ask(fit(Fast(Opaque(), total_steps=64)))
    assert answer.sources is None and answer.residual < 1e-2


def edited_loss(monkeypatch, term):
    real = learn.ppo_loss

    def ppo_loss(logits, value, batch, **settings):
        losses, statistics = real(logits, value, batch, **settings)
        return losses + term(logits, value, batch), statistics

    monkeypatch.setattr(learn, "ppo_loss", ppo_loss)


def test_a_fork_with_another_value_loss_keeps_its_credit(monkeypatch):
    edited_loss(monkeypatch, lambda logits, value, batch: (value - batch["value"] - batch["advantage"]).abs())
    assert closes(ask(fit(Fast(Net(), total_steps=96))))


@pytest.mark.parametrize("edited", ["policy", "advantages"])
def test_a_fork_with_another_policy_term_or_other_advantages_gets_scores_and_no_credit(monkeypatch, edited):
    real = collect.advantages
    if edited == "policy":
        edited_loss(monkeypatch, lambda logits, value, batch: 0.01 * batch["advantage"] * logits[:, 0])
    else:
        monkeypatch.setattr(collect, "advantages", lambda rewards, *rest: real(np.sign(rewards), *rest))
    trained = fit(Fast(Net(), total_steps=96))
    answer = ask(trained)
    assert answer.sources is None and edited in answer.no_credit and "credit" not in answer.table("sample")
    with pytest.raises(InputError, match=edited):
        ask(trained, credit=True)
