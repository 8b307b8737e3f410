"""Networks as other people write them. Each is converted or refused, by every function alike."""

import gymnasium
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tasks import Cue
from torch import nn
from torch.distributions import Categorical, Normal

import bimpala
from bimpala import InputError, dual, eigen, envs, probes
from bimpala.nn import MLP, GatedLinear
from bimpala.ppo.actor import check_outputs
from bimpala.ppo.learn import ppo_loss

pytestmark = pytest.mark.usefixtures("blank_figures")

CUE = envs.Gymnasium(Cue())
FRAMES = torch.tensor([[1.0, 0], [-1, 0.1], [1, 0.5], [-1, 0.9]])


class Expert(nn.Module):
    """Plays `Cue` all but perfectly. `ending` makes its outputs from the logits, the values and itself."""

    def __init__(self, ending=lambda logits, value, _: (logits, value), middle=None):
        super().__init__()
        self.body = nn.Linear(2, 2, bias=False)
        self.middle = middle or nn.Identity()
        self.pi = nn.Linear(2, 2, bias=False)
        self.v = nn.Linear(2, 1)
        self.body.weight.data = torch.eye(2)
        self.pi.weight.data = torch.tensor([[-6.0, 0], [6, 0]])
        self.ending = ending

    def forward(self, x):
        self.last = self.middle(self.body(x))
        return self.ending(self.pi(self.last), self.v(self.last), self)


class Carrying(Expert):
    def forward(self, x, memory=None):
        return *super().forward(x), x


class Needing(Expert):
    def forward(self, x, memory):
        return super().forward(x + memory)


class Remembering(Expert):
    """Each row of a batch keeps the frame with which its episode began."""

    memory = torch.zeros(0, 2)

    def forward(self, x):
        self.memory = torch.where(x[:, 1:] == 0, x, self.memory if len(self.memory) == len(x) else 0)
        return super().forward(self.memory)


def counting(logits, value, own):
    own.calls = getattr(own, "calls", 0) + 1
    return logits * own.calls, value


CONVERTED = {
    "probabilities": lambda logits, value, _: (logits.softmax(1), value),
    "probabilities in float64": lambda logits, value, _: (logits.softmax(1).double(), value),
    "probabilities alone": lambda logits, value, _: logits.softmax(1),
    "a distribution alone": lambda logits, value, _: Categorical(probs=logits.softmax(1)),
    "squeezed": lambda logits, value, _: (logits.squeeze(), value.squeeze()),
    "a list": lambda logits, value, _: [logits, value],
}
REFUSED = {
    "take.*`memory`.*Recurrent": Carrying(),
    "needs `memory`.*Recurrent": Needing(),
    "keeps a state between calls": Expert(counting),
    "keeps a state": Remembering(),
    "random numbers even in eval mode": Expert(lambda logits, value, _: (F.dropout(logits), value)),
    "random numbers even in eval": Expert(lambda logits, value, _: (F.dropout(logits) - torch.tensor([1e8, 0]), value)),
    "rest of the batch": Expert(lambda logits, value, _: (logits.softmax(0), value)),
    "batch norm without": Expert(middle=nn.BatchNorm1d(2, track_running_stats=False)),
    "sample an action": Expert(lambda logits, value, _: (logits.argmax(1), value, logits.amax(1))),
    "discrete actions": Expert(lambda logits, value, _: (Normal(logits, 1), value)),
    "Leave out the third": Expert(lambda logits, value, own: (logits, value, own.last)),
    "a dict of pi, v": Expert(lambda logits, value, _: {"pi": logits, "v": value}),
    "no `forward`": nn.ModuleDict({"actor": nn.Linear(2, 2)}),
}
DOORS = {
    "play": lambda network: envs.evaluate(network, levels=4, env=CUE),
    "command": lambda network: bimpala.analyses.evaluate(network, levels=4, env=CUE),
    "decision": lambda network: dual.decision(network, FRAMES, site="network"),
    "behaviour": lambda network: dual.behaviour(network, FRAMES, lambda logits, _: logits[:, 0]),
    "circuit": lambda network: eigen.mean_circuit(network, FRAMES),
    "training": lambda network: check_outputs(network, CUE, 4),
}


@pytest.mark.parametrize("ending", CONVERTED.values(), ids=CONVERTED)
def test_other_forms_of_one_policy_play_the_same_and_have_the_same_logits(ending):
    wanted = envs.play(Expert(), range(5), env=CUE)
    network = Expert(ending)
    network(FRAMES)  # it now keeps an activation with a graph, which plain copying refuses
    for agent in (network, bimpala.wrap(network, example=FRAMES), lambda frames: network(frames)[:2]):
        if not isinstance(agent, nn.Module) and not isinstance(network(FRAMES), tuple | list):
            continue
        for found, episode in zip(envs.play(agent, range(5), env=CUE), wanted, strict=True):
            assert np.array_equal(found.actions, episode.actions) and found.rewards.sum() == 10
    assert bimpala.analyses.evaluate(network, levels=1, env=CUE)["mean_return"] == 10
    question = dual.decision(network, FRAMES, site="network", action=1, versus=0)
    assert question.value(question.weights).tolist() == pytest.approx([12, -12, 12, -12], abs=1e-2)


@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
@pytest.mark.parametrize(("cause", "network"), REFUSED.items(), ids=REFUSED)
def test_what_is_no_policy_is_refused_with_its_cause(door, cause, network):
    with pytest.raises(InputError, match=cause):
        door(network)


def test_dependence_on_the_batch_is_found_although_every_level_begins_alike():
    network = MLP(147, actions=7)
    with pytest.raises(InputError, match="rest of the batch"):
        envs.play(lambda x: network(x - x.float().mean(0)), [0], env="MiniGrid-Empty-5x5-v0")


@pytest.mark.parametrize("actions", [1, 3])
def test_there_must_be_one_logit_for_each_action(actions):
    with pytest.raises(InputError, match=f"2 actions, but the agent has {actions}"):
        envs.evaluate(MLP(2, actions=actions), levels=1, env=CUE)


def test_a_lone_output_may_be_q_values_so_it_is_not_sampled_until_that_is_settled():
    with pytest.raises(InputError, match=r"Q-values.*`greedy`.*log_softmax"):
        envs.play(Expert(lambda logits, *_: logits), [0], env=CUE)
    with pytest.raises(InputError, match="Q-values"):
        envs.play(lambda frames: Expert()(frames)[0], [0], env=CUE)
    (greedy,) = envs.play(Expert(lambda logits, *_: logits), [0], env=CUE, greedy=True)
    (sampled,) = envs.play(Expert(lambda logits, *_: logits.log_softmax(1)), [0], env=CUE)
    assert greedy.rewards.sum() == sampled.rewards.sum() == 10


def test_torchscript_is_named_where_sites_are_needed():
    with pytest.raises(InputError, match="TorchScript"):
        bimpala.wrap(nn.Sequential(torch.jit.trace(nn.Linear(2, 2), FRAMES)))


def test_analyses_use_eval_mode_and_leave_each_layer_in_its_own():
    network = Expert(middle=nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2).eval(), GatedLinear(2, 2)))
    modes = [layer.training for layer in network.modules()]
    norm, gate = network.middle[1:]
    wanted = network.pi(gate(norm(FRAMES)))
    torch.testing.assert_close(probes.patch(network, "body", FRAMES, FRAMES)[0], wanted)
    torch.testing.assert_close(bimpala.wrap(network, example=FRAMES).run_with_cache(FRAMES)[1]["pi"], wanted)
    torch.testing.assert_close(eigen.layer_input(network, "middle.2", FRAMES), norm(FRAMES))
    envs.evaluate(network, levels=1, env=CUE)
    assert [layer.training for layer in network.modules()] == modes


def test_training_refuses_probabilities_unless_they_are_wrapped():
    network = Expert(lambda logits, value, _: (logits.softmax(1), value[:, 0]))
    with pytest.raises(InputError, match=r"returns probabilities.*wrap"):
        check_outputs(network, CUE, 4)
    check_outputs(wrapped := bimpala.wrap(network), CUE, 4)
    torch.testing.assert_close(wrapped(FRAMES)[0], network.pi(FRAMES).log_softmax(1))


def test_a_subclass_of_ours_that_ends_in_a_softmax_is_refused():
    class Soft(MLP):
        def forward(self, frames):
            logits, value = super().forward(frames)
            return logits.softmax(1), value

    with pytest.raises(InputError, match="not probabilities"):
        dual.decision(Soft(2, actions=2), FRAMES)


def test_a_masked_action_changes_neither_the_loss_nor_its_gradient():
    logits = torch.randn(8, 3, requires_grad=True)
    batch = {"action": torch.arange(8) % 3, **{name: torch.randn(8) for name in ("log_prob", "value", "advantage")}}
    found = []
    for given in (logits, F.pad(logits, (0, 1), value=-torch.inf)):
        losses, statistics = ppo_loss(given, torch.zeros(8), batch, 0.2, 0.5, 0.01)
        found.append((losses, statistics, *torch.autograd.grad(losses.sum(), logits)))
    torch.testing.assert_close(*found)


def test_a_masked_network_trains_on_a_plain_gymnasium_env_and_is_attributed(tmp_path):
    from lightning import Trainer

    def masked(logits, value, own):
        return logits.masked_fill((own.last[:, :1] > 0) & torch.tensor([True, False]), -torch.inf), value[:, 0]

    network = Expert(masked)
    network.pi.weight.data /= 10
    rollouts = bimpala.ppo.Rollouts(
        gymnasium.wrappers.TimeLimit(Cue(), 5), num_envs=4, rollout_steps=8, minibatch_size=16
    )
    trainer = Trainer(default_root_dir=tmp_path, callbacks=[dual.Tape()], logger=False)
    trainer.fit(bimpala.ppo.PPO(network, total_steps=64), rollouts)
    question = dual.decision(network, FRAMES[:1], site="network", action=1)
    (answer,) = dual.attribute(tmp_path, question, replay=True, env=gymnasium.wrappers.TimeLimit(Cue(), 5))
    assert answer.output == pytest.approx(network(FRAMES)[0][0, 1].item()) and answer.residual < 1e-2
