"""What a behaviour asks of its measure: how often, and with which tensors."""

import pytest
import torch

from bimpala import dual, nn
from bimpala.dual.core import behaviour as behaviour_module


def second_action(logits, value):
    return logits.softmax(1)[:, 1]


def spread(logits, value):
    return (value - value.mean()) ** 2


def test_ten_times_the_frames_call_the_measure_about_as_often():
    def calls(frames):
        seen = []
        dual.behaviour(agent, torch.randn(frames, 4), lambda logits, value: seen.append(1) or value)
        return len(seen)

    agent = nn.MLP(4, actions=2)
    assert calls(30_000) <= calls(3_000) + 1 < 12


@pytest.mark.parametrize("measure", [second_action, spread])
@pytest.mark.parametrize("held", [0, 64, 10**6])
def test_the_gradient_is_autograds_however_the_batches_are_grouped(measure, held, monkeypatch):
    monkeypatch.setattr(behaviour_module, "_HELD", held)
    torch.manual_seed(0)
    agent = nn.MLP(4, actions=2).double()
    frames = torch.randn(3_000, 4).double()
    question = dual.behaviour(agent, frames, measure)
    torch.nn.init.normal_(agent.fc.left.weight)
    (expected,) = torch.autograd.grad(measure(*agent(frames)).mean(), agent.fc.left.weight)
    torch.testing.assert_close(question.point(agent.state_dict()).gradient["fc.left.weight"][0], expected)


class Elsewhere(torch.Tensor):
    """Stands for a tensor on a GPU."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_a_measure_gets_cpu_tensors_wherever_the_network_works():
    def measure(logits, value):
        kinds.update({type(logits), type(value)})
        return value

    kinds = set()
    question = dual.behaviour(nn.MLP(4, actions=2), torch.randn(9, 4), measure)
    question._network.register_forward_hook(lambda _, __, outputs: [x.as_subclass(Elsewhere) for x in outputs])
    question.value(question.weights)
    question.point(question.weights)
    assert kinds == {torch.Tensor}
