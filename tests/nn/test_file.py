import subprocess
import sys

import pytest
import torch

import bimpala
from bimpala import Agent, InputError
from bimpala.nn import MLP, Impala
from bimpala.nn.actor_critic import ActorCritic
from bimpala.nn.bilinear_impala import BilinearImpala
from bimpala.nn.file import describe
from bimpala.storage.tensors import write_tensors


def test_an_agent_comes_back_as_it_was_saved(tmp_path, frames):
    agent = Agent(gate="silu", channels=3, kernel=5, pool="average", hidden=7, bias=True, actions=4)
    bimpala.save(agent, tmp_path / "a.safetensors")
    loaded = bimpala.load(tmp_path / "a.safetensors")
    assert loaded.options == agent.options
    assert torch.equal(loaded(frames)[0], agent(frames)[0])


def test_a_run_gives_its_last_agent_its_checkpoint_and_earlier_agents(small_run):
    last, checkpoint = bimpala.load(small_run), bimpala.load(small_run / "checkpoints" / "last.ckpt")
    assert torch.equal(last.fc.left.weight, checkpoint.fc.left.weight)
    assert last.origin == checkpoint.origin == bimpala.nn.Origin(bimpala.Run(small_run).env.as_task(), 512)
    assert [bimpala.load(small_run, step=n).origin.steps for n in (0, 64, 255, 256, 10**9)] == [0, 64, 128, 256, 512]


@pytest.mark.parametrize("file", ["agent.safetensors", "checkpoints/last.ckpt"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_file_is_refused(small_run, tmp_path, file, damage):
    content = bytearray((small_run / file).read_bytes())
    inside = content.index(bimpala.load(small_run).fc.left.weight.detach().numpy().tobytes()[:64]) + 1
    content[inside] ^= 1
    path = tmp_path / file.split("/")[-1]
    path.write_bytes({"cut": content[:inside], "flipped": content, "empty": b""}[damage])
    with pytest.raises(InputError, match="damaged"):
        bimpala.load(path)


def test_a_newer_format_and_wrong_shapes_are_refused(tmp_path):
    agent, path = Agent(channels=2), tmp_path / "a.safetensors"
    write_tensors(path, agent.state_dict(), describe(agent) | {"format": 99})
    with pytest.raises(InputError, match="upgrade"):
        bimpala.load(path)
    write_tensors(path, agent.state_dict(), describe(Agent(channels=3)))
    with pytest.raises(InputError, match="does not fit"):
        bimpala.load(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_loading_a_checkpoint_runs_no_code(tmp_path):
    torch.save({"state_dict": {}, "trap": Trap(tmp_path / "sprung")}, tmp_path / "a.ckpt")
    with pytest.raises(InputError, match="more than plain data"):
        bimpala.load(tmp_path / "a.ckpt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.slow
def test_loading_any_kind_of_agent_imports_neither_the_compiler_nor_procgen(tmp_path):
    agents = [
        bimpala.eigen.truncate(Agent(channels=2, hidden=32, whiten=True, normalise=True), 1, basis="actions"),
        Impala(channels=[1, 1, 1], hidden=2),
        BilinearImpala(channels=[1, 1, 1], kernel=3, hidden=2, actions=15),
        MLP(2, actions=2),
        ActorCritic([1, 36, 36], actions=2, features=2, normalise=True),
    ]
    for number, agent in enumerate(agents):
        bimpala.save(agent, tmp_path / f"{number}.safetensors")
    program = """
import sys, bimpala
for file in sys.argv[1:]:
    bimpala.load(file)
print(*sys.modules.keys() & {"torch._dynamo", "sympy", "pandas", "scipy", "lightning", "procgen"})
"""
    assert subprocess.check_output([sys.executable, "-c", program, *tmp_path.iterdir()], text=True).split() == []
