"""What only a GPU can show. `make gpu-check` runs these, and the speed benchmark."""

import signal
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from training import ROUNDING, TINY, accident, imbalance, same_weights, start

import bimpala
from bimpala import dual
from bimpala.ppo.actor import Actor

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")]

EAGER = ["--trainer.accelerator=cuda", "--model.compile=false", "--data.workers=0", "--total_steps=512"]
EAGER += ["--tape.every=3"]
TUNED = [*EAGER, "--model.compile=true", "--trainer.precision=bf16-mixed", "--recorder.dtype=bfloat16"]


def test_the_cuda_graph_acts_like_the_eager_network_and_follows_new_weights(frames):
    torch.backends.cudnn.allow_tf32 = False
    actor = Actor(bimpala.Agent().cuda(), 4, bimpala.envs.ProcGen(), nullcontext, compiled=False)
    for agent, pixels in ((bimpala.load("maze"), frames[:4]), (bimpala.Agent(), frames[4:])):
        noise = torch.from_numpy(np.random.default_rng(0).gumbel(size=(4, 15))).float()
        actor.load(agent.cuda().state_dict())
        with actor.on_stream():
            acted = actor(pixels.numpy(), noise.cuda())
        logits, value = agent.cpu().double().requires_grad_(False)(pixels)
        action = (logits + noise).argmax(1)
        np.testing.assert_allclose(acted, [action, logits.log_softmax(1)[range(4), action], value], atol=1e-3)


def test_overlapped_collection_acts_with_the_weights_of_one_update_before(train):
    run = train(*EAGER, "--data.overlap=true", "--data.workers=2", "--tape.every=1")
    experience = dual.replay.experience.Experience(bimpala.Run(run))
    for iteration in range(8):
        agent = bimpala.load(run)
        agent.load_state_dict(dual.replay.learner.Snapshot(experience, max(iteration - 1, 0)).weights)
        seen = np.stack([experience.frame(64 * iteration + sample) for sample in range(0, 64, 9)])
        taped = experience.read(experience.piece(iteration), 0)["value"].flatten()[::9]
        np.testing.assert_allclose(taped, agent(seen)[1].detach(), atol=1e-5)


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    options = [*TINY, *TUNED, "--data.overlap=true", "--data.workers=2"]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    killed, unbroken = start(broken, *options, *accident(broken, "SIGKILL")), start(whole, *options)
    err = killed.communicate(timeout=300)[1]
    assert killed.returncode == -signal.SIGKILL and bimpala.load(broken).origin.steps == 256, err
    for process in (start(broken, "--resume"), unbroken):
        err = process.communicate(timeout=300)[1]
        assert process.returncode == 0, err
    assert same_weights(broken, whole)


def test_a_compiled_bfloat16_run_is_attributed_from_records_and_by_replay(train, frames):
    run = train(*TUNED)
    heads, fc, network = (dual.decision(bimpala.load(run), frames[:4], site=s) for s in ("logits", "fc", "network"))
    recorded, replayed = (dual.attribute(run, [heads, fc], replay=replay, top=1) for replay in (False, True))
    assert replayed[0].drift == 0
    assert [a.supporting[0].score for a in replayed] == pytest.approx([a.supporting[0].score for a in recorded], 1e-4)
    assert imbalance(*recorded[:4], *replayed[:4]) < ROUNDING
    # Below the heads, the weight gradient is itself rounded to bfloat16.
    below = recorded[4:] + dual.attribute(run, network, replay=True, top=1)
    assert imbalance(*below) < 2**-8


def test_the_quickstart_trains_and_replays_on_a_gpu(cli, tmp_path):
    cli.text(
        "fit",
        "--config=quickstart",
        "--trainer.accelerator=cuda",
        "--total_steps=4096",
        "--held_out.levels=4",
        "--run_dir=run",
    )
    recorded, replayed = (cli.json("attribute", "run", "--top=1", *replay) for replay in ([], ["--replay"]))
    assert replayed["drift"] == 0 and replayed["attributed"] == pytest.approx(recorded["attributed"], rel=1e-4)


def test_a_gpus_run_replays_on_a_cpu(train, frames):
    run = train(*EAGER)
    question = dual.decision(bimpala.load(run), frames[:2], site="network")
    here, there = (dual.attribute(run, question, replay=True, top=1, device=device) for device in ("cuda", "cpu"))
    assert here[0].drift == 0 and there[0].drift < 1e-2
    assert [a.supporting[0].score for a in there] == pytest.approx([a.supporting[0].score for a in here], rel=1e-2)


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("evaluate maze --levels 8 --max_steps 30 --greedy", "mean_steps"),
        ("decompose maze --action left --levels 2 --top 1", "residual"),
        ("decompose maze --site stage1.block0.gate --channel 0 --levels 2 --top 1", "residual"),
        ("ablate maze --basis actions --keep 4 --levels 4 --max_steps 20", "rows"),
        ("probe maze --pairs 30 --sites fc", "split"),
        ("explain maze --pairs 30 --levels 2 --max_steps 5 --site stage2.block1", "gap"),
        ("attribute RUN --top 1 --site fc --channel 1", "attributed"),
        ("report RUN --level 3 --max_steps 4", "training_frames"),
    ],
    ids=lambda value: value.split()[0],
)
def test_an_analysis_gives_the_same_result_on_both_devices(cli, request, command, key):
    words = [request.getfixturevalue("small_run") if word == "RUN" else word for word in command.split()]
    here, there = (cli.json(*words, "--device", device)[key] for device in ("cuda", "cpu"))
    assert here == (pytest.approx(there, rel=1e-3, abs=1e-5) if isinstance(there, float) else there)
