"""Files of weights as people save them."""

import argparse
import collections
import dataclasses
import enum
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bimpala
from bimpala import InputError


def network():
    return nn.Sequential(collections.OrderedDict(actor=nn.Linear(2, 3), critic=nn.Linear(2, 1)))


def behind(prefix, state):
    return {prefix + name: weight for name, weight in state.items()}


def loads(path, state):
    found = bimpala.load(path, into=network()).state_dict()
    return all(found[name].equal(weight) for name, weight in state.items())


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(slots=True)
class Settings:
    rate: float = 0.1


class Attributes(dict):
    pass


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


PLACES = {
    "another key": lambda state: {"step": torch.tensor(4), "model_state": state},
    "nested": lambda state: {"agent": {"policy": state}},
    "in a list": lambda state: [state, {"lr": 0.1}],
    "a prefix": lambda state: {"state_dict": behind("policy.net.", state)},
    "twice the same": lambda state: {"model": state, "best": {name: x.clone() for name, x in state.items()}},
    "the usual key first": lambda state: {"ema": network().state_dict(), "model_state_dict": state},
    "a dict for each part": lambda state: {
        part: {name: state[f"{part}.{name}"] for name in ("weight", "bias")} for part in ("actor", "critic")
    },
    "beside an optimiser": lambda state: Attributes(net=state, optimiser={"state": {0: {"step": torch.ones(())}}}),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_weights_are_found_wherever_they_are(tmp_path, place):
    state = network().state_dict()
    torch.save(place(state), tmp_path / "m.pth.tar")
    assert loads(tmp_path / "m.pth.tar", state)


def test_a_lazy_layer_takes_its_shape_from_the_file_and_no_layer_changes_its_mode(tmp_path):
    saved = network()
    torch.save(saved.state_dict(), tmp_path / "m.pt")
    lazy = network()
    lazy.actor = nn.LazyLinear(3).eval()
    assert bimpala.load(tmp_path / "m.pt", into=lazy).actor.weight.equal(saved.actor.weight)
    assert [layer.training for layer in lazy.modules()] == [True, False, True]


def test_other_things_beside_the_weights_are_skipped_and_none_is_run(cli):
    state = network().state_dict()
    beside = [np.float64(1), {np.int64(3): np.arange(3)}, argparse.Namespace(lr=1), Path("logs"), Colour.RED, Trap()]
    beside += [Settings(), collections.deque([1.0], 5), collections.defaultdict(list, a=[1]), np.random.default_rng(0)]
    torch.save({"beside": beside, "model": state}, "m.cleanrl_model")
    assert loads("m.cleanrl_model", state) and not Path("sprung").exists()
    assert not any(isinstance(each, tuple) and "Trap" in each[1] for each in torch.serialization.get_safe_globals())


def test_statistics_of_observations_are_not_dropped(tmp_path):
    state = network().state_dict()
    torch.save({"model": state, "more": {"obs_rms": argparse.Namespace(mean=np.zeros(2))}}, tmp_path / "m.pt")
    with pytest.raises(InputError, match=r"more\.obs_rms.*weights alone"):
        bimpala.load(tmp_path / "m.pt", into=network())
    torch.save({"model": state, "obs_rms": None, "reward_normalizer": {"count": 3}}, tmp_path / "m.pt")
    assert loads(tmp_path / "m.pt", state)

    holding = network()
    holding.register_buffer("obs_mean", torch.zeros(2))
    torch.save({"model": state | {"obs_mean": torch.ones(2)}}, tmp_path / "m.pt")
    assert bimpala.load(tmp_path / "m.pt", into=holding).obs_mean.all()


def test_a_buffer_may_be_a_mask(tmp_path):
    masked = network()
    masked.register_buffer("mask", torch.tensor([0, -torch.inf]))
    torch.save(masked.state_dict(), tmp_path / "m.pt")
    masked.mask.zero_()
    assert bimpala.load(tmp_path / "m.pt", into=masked).mask[1] == -torch.inf


def zip_of_notes(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "")


WHOLE = {
    "under online, target": lambda path: torch.save(
        {"online": network().state_dict(), "target": network().state_dict()}, path
    ),
    "holds no weights": lambda path: torch.save({"epoch": 3}, path),
    "not finite, in actor.weight": lambda path: torch.save(
        {name: x * torch.nan for name, x in network().state_dict().items()}, path
    ),
    "pickle_protocol": lambda path: torch.save(network().state_dict(), path, pickle_protocol=4),
    "TorchScript": lambda path: torch.jit.save(torch.jit.trace(nn.Identity(), torch.ones(1)), path),
    "plain pickle": lambda path: path.write_bytes(pickle.dumps({"weights": [1.0] * 9})),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "web page": lambda path: path.write_text("\n<!DOCTYPE html>"),
    "notes.txt": zip_of_notes,
}


@pytest.mark.parametrize("name", ["m.pt", "m.bin"])
@pytest.mark.parametrize(("cause", "write"), WHOLE.items(), ids=WHOLE)
def test_a_file_that_is_whole_is_never_called_damaged(cli, name, cause, write):
    write(Path(name))
    with pytest.raises(InputError, match=cause) as refusal:
        bimpala.load(name, into=network())
    assert "damaged" not in str(refusal.value)
