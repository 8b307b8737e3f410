import subprocess
import sys

import pytest
import torch

import bimpala
from bimpala import Agent, InputError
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
def test_weights_can_be_read_without_procgen_and_playing_says_what_to_install():
    program = """
import sys
sys.modules["procgen"] = sys.modules["gym"] = None
import bimpala
assert bimpala.eigen.decompose(bimpala.load("maze"), "fc", "left").values.any()
from bimpala.cli import main
sys.exit(main(["evaluate", "maze"]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("bimpala: ProcGen is not installed") and "pip install procgen" in result.stderr
