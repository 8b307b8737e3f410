"""What a GPU must do. `make gpu-check` runs these on one.

Few machines have a GPU, so each test also runs on the CPU, which keeps it in step with the code. There it cannot show
anything about graphs, streams or kernels.
"""

import signal
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from training import ROUNDING, SMALL, TINY, accident, imbalance, same_weights, start

import bimpala
from bimpala import dual
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.learner import Snapshot
from bimpala.hardware.devices import find_device
from bimpala.ppo.actor import Actor

ON_A_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")]


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_A_GPU)])
def device(request):
    return request.param


@pytest.fixture
def eager(device):
    return [f"--trainer.accelerator={device}", "--model.compile=false", "--data.workers=0", "--tape.every=3"]


@pytest.fixture
def tuned(device, eager):
    """As a GPU trains by default. Compiling for the CPU is slow, and has a test of its own."""
    compiled = f"--model.compile={str(device == 'cuda').lower()}"
    return [*eager, compiled, "--trainer.precision=bf16-mixed", "--recorder.dtype=bfloat16"]


def test_the_actor_acts_like_the_eager_network_and_follows_new_weights(device, frames):
    device = find_device(device)
    trained = bimpala.load("maze")
    actor = Actor(trained.untrained().to(device), 4, bimpala.envs.ProcGen(), nullcontext, compiled=False)
    noise = torch.from_numpy(np.random.default_rng(0).gumbel(size=(4, 15))).float()
    for agent, pixels in ((trained, frames[:4]), (trained.untrained(), frames[4:])):
        actor.load(agent.to(device))
        with actor.on_stream():
            acted = actor(pixels.numpy(), noise.to(device))
        logits, value = agent.cpu().double().requires_grad_(False)(pixels)
        action = (logits + noise).argmax(1)
        np.testing.assert_allclose(acted, [action, logits.log_softmax(1)[range(4), action], value], atol=1e-3)


def test_overlapped_collection_acts_with_the_weights_of_one_update_before(train, eager):
    run = train(*eager, "--data.overlap=true", "--data.workers=2", "--tape.every=1")
    experience = Experience(bimpala.Run(run))
    agent = bimpala.load(run)
    for iteration in range(4):
        agent.load_state_dict(Snapshot(experience, max(iteration - 1, 0)).weights)
        seen = np.stack([experience.frame(64 * iteration + sample) for sample in range(0, 64, 9)])
        taped = experience.read(experience.piece(iteration), 0)["value"].flatten()[::9]
        np.testing.assert_allclose(taped, agent(seen)[1].detach(), atol=1e-5)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, tuned):
    options = [*TINY, *tuned, "--total_steps=512", "--data.overlap=true", "--data.workers=1"]
    broken = tmp_path / "broken"
    whole = tmp_path / "whole"
    killed = start(broken, *options, *accident(broken, "SIGKILL"))
    unbroken = start(whole, *options)
    err = killed.communicate(timeout=300)[1]
    assert killed.returncode == -signal.SIGKILL and 0 < bimpala.load(broken).origin.steps < 512, err
    for process in (start(broken, "--resume", "--allow_import=plugins"), unbroken):
        err = process.communicate(timeout=300)[1]
        assert process.returncode == 0, err
    assert same_weights(broken, whole)


def test_a_bfloat16_run_is_attributed_from_records_and_by_replay(train, frames, tuned):
    run = train(*tuned)
    heads, fc, network = (dual.decision(bimpala.load(run), frames[:4], site=s) for s in ("logits", "fc", "network"))
    recorded, replayed = (dual.attribute(run, [heads, fc], replay=replay, top=1) for replay in (False, True))
    assert replayed[0].drift == 0
    from_records, from_replay = ([a.supporting[0].score for a in answers] for answers in (recorded, replayed))
    assert from_replay[:4] == pytest.approx(from_records[:4], 1e-4)
    assert imbalance(*recorded[:4], *replayed[:4]) < ROUNDING
    # Below the heads, the weight gradient is itself rounded to bfloat16.
    assert from_replay[4:] == pytest.approx(from_records[4:], 2**-8)
    below = recorded[4:] + dual.attribute(run, network, replay=True, top=1)
    assert imbalance(*below) < 2**-8


@pytest.mark.usefixtures("blank_figures")
def test_the_quickstart_trains_and_replays(cli, train, device):
    run = train(f"--trainer.accelerator={device}", base=SMALL)
    recorded, replayed = (cli.json("attribute", run, "--top=1", *replay) for replay in ([], ["--replay"]))
    assert replayed["drift"] == 0 and replayed["attributed"] == pytest.approx(recorded["attributed"], rel=1e-4)


def test_a_run_replays_on_its_own_device_and_on_a_cpu(train, frames, eager, device):
    run = train(*eager)
    question = dual.decision(bimpala.load(run), frames[:2], site="network")
    here, there = (dual.attribute(run, question, replay=True, top=1, device=each) for each in (device, "cpu"))
    assert here[0].drift == 0 and there[0].drift < 1e-2
    assert [a.supporting[0].score for a in there] == pytest.approx([a.supporting[0].score for a in here], rel=1e-2)


@pytest.mark.usefixtures("blank_figures", "few_corner_frames")
@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("evaluate --levels 8 --max_steps 30 --greedy", "mean_steps"),
        ("decompose --action left --levels 2 --top 1", "residual"),
        ("decompose --site stage1.block0.gate --channel 0 --levels 2 --top 1", "residual"),
        ("ablate --basis actions --keep 2 --levels 4 --max_steps 10", "rows"),
        ("circuit", "output"),
        ("probe --pairs 30 --sites fc", "split"),
        ("explain --pairs 30 --levels 2 --max_steps 5", "gap"),
        ("attribute --top 1 --site fc --channel 1", "attributed"),
        ("diagnose --levels 20 --max_steps 4 --action left", "failed"),
        ("compare --top 0", "score"),
        ("report --level 3 --max_steps 4", "training_frames"),
    ],
    ids=lambda value: value.split()[0],
)
def test_an_analysis_gives_the_result_that_it_gives_on_a_cpu(cli, quickstart_run, device, command, key):
    name, *options = command.split()
    suffix = ".html" if name == "report" else ""
    here, there = (
        cli.json(name, quickstart_run, *options, "--device", each, "--out", out + suffix)[key]
        for each, out in ((device, "here"), ("cpu", "there"))
    )
    assert here == (pytest.approx(there, rel=1e-3, abs=1e-5) if isinstance(there, float) else there)


@pytest.mark.pinned
def test_the_main_config_trains_at_its_real_shapes_and_a_decision_is_attributed(train, frames, device):
    """The network, the game and the recording are the config's own. The iteration has 64 steps, not 16,384."""
    batch = ["--data.num_envs=8", "--data.rollout_steps=8", "--data.minibatch_size=32", "--total_steps=64"]
    watched = ["--held_out.levels=2", "--held_out.max_steps=2", "--attention_maps.levels=1"]
    run = train(*batch, *watched, f"--trainer.accelerator={device}", base=["--config=bimpala_maze"])
    agent = bimpala.load(run)
    shapes = [{name: each.shape for name, each in one.named_parameters()} for one in (agent, bimpala.load("maze"))]
    assert agent.origin.steps == 64 and shapes[0] == shapes[1]
    (answer,) = dual.attribute(run, dual.decision(agent, frames[0]), top=1)
    assert answer.attributed != 0 and imbalance(answer) < 2**-8  # the records are bfloat16
