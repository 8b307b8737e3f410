"""Networks and weights from other programs. Each layout is set against a plain forward pass on its own names."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import bimpala
from bimpala import InputError, dual, eigen, probes
from bimpala.nn import MLP, SITES, GatedConv2d, GatedLinear, Impala
from bimpala.nn.agent import Block
from bimpala.nn.bilinear_impala import BilinearImpala

pytestmark = pytest.mark.usefixtures("blank_figures")


class Odd(nn.Module):
    """It works in place, calls a layer twice, and gives a distribution and a column of values."""

    def __init__(self):
        super().__init__()
        self.read, self.act, self.twice = nn.Linear(48, 6), nn.ReLU(inplace=True), nn.Linear(6, 6)
        self.last, self.pi, self.v = GatedLinear(6, 5), nn.Linear(5, 15), nn.Linear(5, 1)

    def forward(self, frames):
        x = self.read(frames[:, ::16, ::16].flatten(1) / 255 - 0.5)
        self.act(x)
        x = self.last(self.twice(self.twice(x)))
        return torch.distributions.Categorical(logits=self.pi(x)), self.v(x)


@torch.no_grad()
def test_a_wrapped_network_has_a_site_for_each_call_and_stays_as_it_was(frames):
    net = Odd()
    agent, x = bimpala.wrap(net), net.read(frames[:, ::16, ::16].flatten(1) / 255 - 0.5)
    (logits, value), cache = agent.run_with_cache(frames.numpy())
    assert agent.sites == ("read", "act", "twice", "twice#2", "last", "pi", "v") == tuple(cache)
    assert cache["read"].equal(x) and x.min() < 0 and cache["twice#2"].equal(net.twice(net.twice(x.relu())))
    assert logits.equal(net(frames)[0].logits) and value.equal(net(frames)[1][:, 0])
    for site, rest in (("act", lambda x: net.twice(net.twice(x))), ("twice", net.twice), ("twice#2", lambda x: x)):
        wanted = net.v(net.last(rest(torch.ones(8, 6))))[:, 0]
        with agent.hooks({site: torch.ones_like}):
            assert agent(frames)[1].equal(wanted)
    assert probes.patch(agent, "read", frames[:2], frames[2:4])[1].equal(agent(frames[:2])[1])
    assert type(net) is Odd and not any(layer._forward_hooks for layer in net.modules())


def test_a_layer_that_runs_twice_is_hooked_only_within_forward(frames):
    agent = bimpala.wrap(Odd())
    with agent.hooks({"twice#2": torch.zeros_like}):
        assert all(agent(frames)[1].equal(agent.v.bias.expand(8)) for _ in range(2))
        with pytest.raises(InputError, match="call the network itself"):
            agent.twice(torch.ones(1, 6))


def test_what_a_subclass_adds_is_a_site_in_the_order_in_which_it_runs(frames):
    class Deeper(bimpala.Agent):
        def __init__(self):
            super().__init__(channels=2, hidden=4)
            self.stage1.add_module("block2", Block(GatedConv2d(2, 2)))

    class Twice(MLP):
        def forward(self, frames):
            return super().forward(self.fc(frames))

    sites = [*SITES]
    sites[sites.index("stage1") : sites.index("stage1")] = ["stage1.block2.gate", "stage1.block2"]
    assert [*Deeper().run_with_cache(frames)[1]] == sites == [*Deeper().untrained().sites]
    assert Twice(2, actions=2, hidden=2).sites == ("fc", "fc#2", "logits", "value")


@torch.no_grad()
def test_heads_and_the_gate_before_them_are_found_by_what_they_do(frames):
    agent = bimpala.wrap(Odd(), game="heist")
    spectrum, cache = eigen.decompose(agent, "fc", "left"), agent.run_with_cache(frames)[1]
    found = spectrum.contributions(cache["twice#2"]).sum(1) + agent.pi.bias[1]
    torch.testing.assert_close(found.float(), cache["pi"][:, 1])
    with pytest.raises(InputError, match="`prepare`"):
        _ = bimpala.wrap(nn.Conv2d(3, 3, 3)).sites


def test_a_wrapped_network_trains_and_its_own_logit_is_attributed(tmp_path, frames):
    from lightning import Trainer

    agent = bimpala.wrap(Odd())
    trainer = Trainer(default_root_dir=tmp_path, callbacks=[dual.Recorder(["pi"]), dual.Tape()], logger=False)
    trainer.fit(
        bimpala.ppo.PPO(agent, total_steps=64), bimpala.ppo.Rollouts(num_envs=4, rollout_steps=8, minibatch_size=16)
    )
    found = bimpala.analyses.attribute(tmp_path, into=Odd(), level=0, action="up", top=1)
    raw = agent.run_with_cache(frames[:1])[1]["pi"][0, 5]
    assert found["output"] == pytest.approx(float(raw), abs=1e-6) and found["residual"] < 1e-2
    whole = dual.decision(agent, frames[:1], site="network", action="up")
    assert found["label"] == "the logit of up" and whole.labels == ["the log-probability of up, in the whole network"]
    assert whole.value(whole.weights).item() == pytest.approx(agent(frames[:1])[0].log_softmax(1)[0, 5].item())
    report = bimpala.report.write_report(
        tmp_path, tmp_path / "r.html", into=Odd(), levels=[0], max_steps=2, replay=True
    )
    assert report.training_frames > 0


def test_a_report_keeps_to_its_game_and_its_commands_name_it(cli):
    torch.save(Odd().state_dict(), "m.pt")
    options = {"basis": "actions", "keep": [1], "levels": 1, "max_steps": 1, "control": False}
    other = bimpala.analyses.decompose("m.pt", into=Odd(), game="coinrun", action="up", levels=2, top=1)
    report = bimpala.report.write_report("m.pt", into=Odd(), game="heist", levels=[0], max_steps=1)
    assert report.skipped == {other.folder.name: "it was made in coinrun (easy)"} and not report.analyses
    assert f"bimpala probe m.pt --game heist --into {__name__}.Odd" in report.missing
    own, away = (bimpala.analyses.ablate("maze", game=game, **options).folder for game in ("maze", "heist"))
    assert own.name != away.name


class Twisted(Odd):
    def forward(self, frames):
        return super().forward(frames)[::-1]


@pytest.mark.parametrize(("net", "cause"), [(nn.Conv2d(3, 3, 3), "`prepare`"), (Twisted(), "logits, then values")])
def test_a_network_that_cannot_play_is_refused(net, cause):
    with pytest.raises(InputError, match=cause):
        bimpala.analyses.evaluate(net, game="maze", levels=1, max_steps=1)


def test_playing_leaves_a_network_in_training_as_it_was():
    net = Odd()
    net.act = nn.BatchNorm1d(6)
    bimpala.envs.play(bimpala.wrap(net, game="maze"), [0, 1], max_steps=2)
    assert net.act.training and net.act.num_batches_tracked == 0


def test_a_network_of_vectors_is_probed_on_its_users_examples(cli):
    x = torch.randn(200, 3).numpy()
    examples = probes.Examples(x, x[:, 0] > 0, range(200))
    assert bimpala.analyses.probe(nn.Sequential(nn.Linear(3, 8)), examples=examples)["sites"]["0"]["f1"] > 0.8


@pytest.mark.parametrize("key", [None, "model_state_dict", "state_dict"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_a_state_dict_fills_a_network_however_it_was_saved(tmp_path, key, prefix):
    net = Odd()
    state = {prefix + name: weight for name, weight in net.state_dict().items()}
    torch.save({key: state, "epoch": 3} if key else state, tmp_path / "m.PTH", _use_new_zipfile_serialization=bool(key))
    safetensors.torch.save_file(state, tmp_path / "m.safetensors")
    for file in ("m.PTH", "m.safetensors"):
        assert bimpala.load(tmp_path / file, into=Odd()).pi.weight.equal(net.pi.weight)


def test_a_mismatch_names_keys_and_shapes_and_nothing_is_run(tmp_path):
    state = Odd().state_dict() | {"pi.weight": torch.zeros(4, 5), "more": torch.zeros(1)}
    del state["v.bias"]
    torch.save(state, file := tmp_path / "m.pt")
    with pytest.raises(InputError, match=r"pi.weight is \[4, 5\] in the file and \[15, 5\].*v.bias \[1\].*more \[1\]"):
        bimpala.load(file, into=Odd())
    with pytest.raises(InputError, match=r"does not know .*--into"):
        bimpala.load(file)
    torch.save(nn.Linear(1, 1), file)
    with pytest.raises(InputError, match=r"more than plain data.*linear\.Linear"):
        bimpala.load(file)


class Plain(dict):
    """Layers that draw their weights as they are used."""

    def layer(self, name, x, outputs, kernel=None, bias=True):
        shape = (outputs, x.shape[1], *[kernel] * 2 * bool(kernel))
        self[f"{name}.weight"] = weight = torch.randn(shape) * 0.7 / torch.Size(shape[1:]).numel() ** 0.5
        offset = self.setdefault(f"{name}.bias", torch.randn(outputs) / 10) if bias else None
        return F.conv2d(x, weight, offset, padding=kernel // 2) if kernel else F.linear(x, weight, offset)

    def authors(self, x):
        x = self.layer("conv", x, 4, 7)
        for i in range(3):
            x = F.max_pool2d(x, 7, 2, 3)
            for j in range(2):
                a, b = (self.layer(f"conv_seqs.{i}.res_block{j}.conv{k}", x, 4, 7, False) for k in range(2))
                x = x + a * b
        a, b = (self.layer(f"hidden_fc{k}", x.flatten(1), 9, bias=False) for k in (1, 2))
        return self.layer("logits_fc", a * b, 15), self.layer("value_fc", a * b, 1)

    def authors_first(self, x):
        def biased(name, y):
            self[name] = torch.randn(y.shape[1]) / 5
            return y + self[name].view(-1, *[1] * (y.ndim - 2))

        for i, width in enumerate((3, 5, 4)):
            x = F.max_pool2d(self.layer(f"conv_seqs.{i}.conv", x, width, 5), 5, 2, 2)
            for block in (f"conv_seqs.{i}.res_block{j}" for j in range(2)):
                a, b = (biased(f"{block}.b_{k}", self.layer(f"{block}.conv{k}", x, width, 5)) for k in range(2))
                x = x + self.layer(f"{block}.conv2", a * b, width, 5)
        a, b = (biased(f"bfc{k}", self.layer(f"hidden_fc{k}", x.flatten(1), 9)) for k in (1, 2))
        return self.layer("logits_fc", a * b, 15), self.layer("value_fc", a * b, 1)

    def impala(self, x, stage, block, first, fc, heads):
        for i, width in enumerate((3, 5, 4), first):
            x = F.max_pool2d(self.layer(f"{stage}{i}.conv", x, width, 3), 3, 2, 1)
            for name in (f"{stage}{i}.{block}{j}.conv" for j in (first, first + 1)):
                x = x + self.layer(
                    f"{name}{first + 1}", self.layer(f"{name}{first}", x.relu(), width, 3).relu(), width, 3
                )
        x = self.layer(fc, x.relu().flatten(1), 9).relu()
        return self.layer(heads[0], x, 15), self.layer(heads[1], x, 1)

    def tools(self, x):
        return self.impala(x, "embedder.block", "res", 1, "embedder.fc", ("fc_policy", "fc_value"))

    def cleanrl(self, x):
        return self.impala(x, "network.", "res_block", 0, "network.5", ("actor", "critic"))


@pytest.mark.parametrize(
    ("layout", "kind"),
    [("authors", bimpala.Agent), ("authors_first", BilinearImpala), ("tools", Impala), ("cleanrl", Impala)],
)
def test_a_known_layout_needs_no_class_and_saves_as_ours(tmp_path, frames, layout, kind):
    weights = Plain()
    logits, value = getattr(weights, layout)(frames.permute(0, 3, 1, 2) / 255)
    torch.save({"agent": {f"net.{name}": x for name, x in weights.items()}}, tmp_path / "m.pt")
    bimpala.save(bimpala.load(tmp_path / "m.pt"), tmp_path / "ours.safetensors")
    agent = bimpala.load(tmp_path / "ours.safetensors")
    outputs, cache = agent.run_with_cache(frames)
    torch.testing.assert_close(outputs, (logits, value[:, 0]), rtol=1e-4, atol=1e-4)
    assert type(agent) is kind and set(cache) == set(agent.sites)


def test_a_layout_that_is_trained_in_both_modes_plays_only_once_one_is_chosen(cli):
    (weights := Plain()).tools(torch.zeros(1, 3, 64, 64))
    torch.save(dict(weights), "m.pt")
    bimpala.save(bimpala.wrap(bimpala.load("m.pt"), game="maze"), "ours.safetensors")
    assert "--mode hard" in cli.refusal("evaluate", "m.pt", "--game=maze")
    assert "--mode hard" in cli.refusal("evaluate", "ours.safetensors")
    found = cli.json("evaluate", "m.pt", "--game=maze", "--mode=hard", "--levels=1", "--max_steps=1")
    assert found["environment"] == "maze (hard)"
    assert bimpala.envs.ProcGen.of(bimpala.wrap(bimpala.load("ours.safetensors"), mode="hard")).mode == "hard"


def test_the_authors_first_layout_has_eigenfilters(cli):
    (weights := Plain()).authors_first(torch.zeros(1, 3, 64, 64))
    torch.save(dict(weights), "m.pt")
    where = ["m.pt", "--game=maze", "--mode=hard"]
    found = cli.json("decompose", *where, "--site=stage2.block1.gate", "--channel=0", "--levels=1", "--top=1")
    assert found["environment"] == "maze (hard)" and found["residual"] < 1e-4
    assert cli.json("circuit", *where)["residual"] < 1e-4


def test_the_commands_work_on_a_foreign_file(cli):
    (weights := Plain()).cleanrl(torch.zeros(1, 3, 64, 64))
    torch.save(dict(weights), "m.pt")
    assert "--game" in cli.refusal("evaluate", "m.pt")
    assert [*cli.json("probe", "m.pt", "--game=maze", "--pairs=20", "--sites", "fc")["sites"]] == ["fc"]
    (shown,) = cli.json("report", "m.pt", "--game=maze", "--level=1", "--max_steps=2")["analyses"]
    assert shown.startswith("probe-cheese_at")
