import io
import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from PIL import Image
from training import ROOT, SMALL, TINY, events, same_weights, wait_for

import bimpala
from bimpala.run import config_file
from bimpala.run.settings import flatten
from bimpala.training import configs as config

PPO_CONFIGS = sorted(set(config.bundled()) - {"circles", "probe_cheese"})
FEW_STEPS = ["--total_steps=8", "--data.num_envs=2", "--data.rollout_steps=4", "--data.minibatch_size=8"]
TAGS = {
    *(f"charts/{name}" for name in ("episodic_return", "episodic_length", "SPS", "learning_rate")),
    *(f"charts/held_out_{whose}{name}" for whose in ("", "random_") for name in ("return", "solved")),
    *(f"losses/{name}" for name in ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "gradient_norm")),
    *(f"losses/{name}" for name in ("explained_variance", "unexplained_variance", "old_approx_kl")),
}


@pytest.mark.parametrize("name", PPO_CONFIGS)
@pytest.mark.slow
def test_every_config_trains_the_agent_that_its_name_says(cli, name):
    quiet = ["--held_out=null", "--attention_maps=null", "--spectra=null", "--data.workers=0"]
    cli.text("fit", "--config", ROOT / "configs" / f"{name}.yaml", *FEW_STEPS, *quiet)
    agent = bimpala.load(f"logs/{name}/version_0")
    assert not same_weights(f"logs/{name}/version_0", f"logs/{name}/version_0/agents/{0:012}.safetensors")
    network = {"cartpole": "MLP", "gymnasium": "MLP", "impala_maze": "Impala"}.get(name, "Agent")
    game = next((game for game in ("dodgeball", "heist", "plunder") if game in name), "maze")
    assert type(agent).__name__ == network
    assert agent.origin.game == (None if network == "MLP" else game)
    if isinstance(agent, bimpala.Agent):
        assert agent.options["gate"] == ("relu" if name.startswith("relu") else "bilinear")
        assert agent.options["kernel"] == agent.options["pool_size"] == (7 if name == "bimpala_maze_7x7" else 3)


@pytest.fixture(scope="module")
def watched_run(train):
    return train("--held_out.levels=2", "--held_out.times=2", "--attention_maps.levels=1", "--spectra.every=2")


@pytest.mark.slow
def test_curves_and_pictures_are_logged_against_environment_steps(watched_run):
    logged = events(watched_run)
    assert set(logged.Tags()["scalars"]) >= TAGS
    assert [event.step for event in logged.Scalars("losses/entropy")] == [64, 128, 192, 256]
    assert [event.step for event in logged.Scalars("charts/held_out_return")] == [128, 256]
    assert Image.open(io.BytesIO(logged.Images("play/held_out")[-1].encoded_image_string)).n_frames > 1
    for picture in ("map", "frames", "where", "over_training"):
        assert [image.step for image in logged.Images(f"attention/level_1000000/{picture}")] == [128, 256]
    assert any(tag.startswith("effective_rank/fc") for tag in logged.Tags()["scalars"])


def test_a_real_tensorboard_serves_the_curves_and_hyperparameters(watched_run, tmp_path):
    log = tmp_path / "log"
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", watched_run, "--host=127.0.0.1", "--port=0"]
    with log.open("w") as output, subprocess.Popen([*command, "--load_fast=false"], stderr=output) as server:
        try:
            wait_for(lambda: "http://" in log.read_text() and "CTRL" in log.read_text())
            address = log.read_text().split(" at ")[-1].split()[0]

            def get(path):
                return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address + path))

            wait_for(lambda: set(get("data/plugin/scalars/tags").get(".", ())) >= TAGS)
            assert get("data/plugin/scalars/scalars?run=.&tag=charts/SPS")[-1][1] == 256
            experiment = get("data/plugin/hparams/experiment?request=%7B%7D")
        finally:
            server.kill()
    assert {"data.env.game", "optimizer.lr"} <= {info["name"] for info in experiment["hparamInfos"]}
    assert "charts/episodic_return" in {info["name"]["tag"] for info in experiment["metricInfos"]}


def test_a_long_run_on_a_cpu_says_so_at_once(cli):
    options = [*FEW_STEPS[1:], "--trainer.accelerator=cpu", "--trainer.max_steps=1", "--held_out=null"]
    status, _, err = cli.run("fit", "--config=bimpala_maze", "--attention_maps=null", *options)
    assert status == 0
    assert "25,000,000 steps will take about" in err and "--config quickstart" in err


@pytest.mark.slow
def test_the_full_maze_config_trains_at_its_real_shapes_and_a_decision_is_attributed(cli):
    options = ["--trainer.accelerator=cpu", "--trainer.max_epochs=1", "--held_out=null", "--attention_maps=null"]
    cli.text("fit", "--config", ROOT / "configs" / "bimpala_maze.yaml", *options, "--data.passes=1", "--run_dir=run")
    answer = cli.json("attribute", "run", "--level=1000009", "--top=1")
    assert answer["samples"] == 256 * 64 and answer["residual"] < 0.01  # its records are in bfloat16


def test_a_slow_machine_does_not_advise_the_quickstart_to_use_the_quickstart(cli, monkeypatch):
    monkeypatch.setattr("bimpala.callbacks.progress_bar._seconds_per_step", lambda _: 1.0)
    options = [option for option in SMALL if not option.startswith("--total_steps")]
    status, _, err = cli.run("fit", *options, "--trainer.max_steps=1")
    assert status == 0 and "will take about" in err and "--config quickstart" not in err


@pytest.mark.parametrize(("broken", "cause"), [("compiler", "there is no no-such-compiler"), ("headers", "Python.h")])
def test_compiling_without_the_tools_is_refused_before_training(cli, tmp_path, monkeypatch, broken, cause):
    monkeypatch.setenv("CXX", "no-such-compiler" if broken == "compiler" else sys.executable)
    monkeypatch.setattr(
        "bimpala.hardware.devices.sysconfig", SimpleNamespace(get_path=lambda _: tmp_path, get_python_version=str)
    )
    message = cli.refusal("fit", *TINY, "--model.compile=true")
    assert cause in message and "--model.compile false" in message and not list(tmp_path.glob("logs/*/*"))


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--data.env.game=mase", "did you mean 'maze'"),
        ("--data.env.mode=extreme", "choose from easy, hard"),
        ("--data.nm_envs=3", "nm_envs"),
        ("--colour=red", "colour"),
        ("--data.minibatch_size=48", "divide"),
        ("--data.num_envs=1e6", "between 1 and 4,096"),
        ("--data.gamma=high", "gamma"),
        ("--total_steps=1.5", "total_steps"),
        ("--model.network.kernel=4", "odd"),
        ("--model.network=no.such.Class", "no.such.Class"),
        ("--recorder.layers=[stage9]", "unknown layer"),
        ("--optimizer=Adagrad", "Adagrad"),
        ("--optimizer.lr=-1", "learning rate"),
        ("--trainer.precision=bf16-true", "precision"),
        ("--trainer.accelerator=abacus", "abacus"),
        ("--config=missing.yaml", "quickstart"),
        ("--resume", "no run"),
        ("--trainer.gradient_clip_val=-1", "gradient_clip_val"),
        ("--trainer.max_time=30", "DD:HH:MM:SS"),
        ("--trainer.accumulate_grad_batches=0", "accumulate"),
        ("--trainer.strategy=ddp_spawn", "use ddp"),
        ("--data.env.max_size=8", "odd and between 3 and 15"),
        ("--model.network.stride=5", "multiple of the stride"),
        ("--model.network.crop=28", "hides part of the maze, which needs 60"),
        ("--threads=0", "threads"),
        ("--seed_everything=-1", "seed_everything"),
    ],
)
def test_bad_settings_get_one_line_and_leave_no_run(cli, tmp_path, option, cause):
    message = cli.refusal("fit", *TINY, option)
    assert cause in message and len(message) < 400
    assert not list(tmp_path.glob("logs/*/*"))


def test_no_run_or_other_folder_is_overwritten(cli, small_run, tmp_path):
    assert "already holds a run" in cli.refusal("fit", *TINY, "--run_dir", small_run)
    (tmp_path / "config.yaml").write_text("mine: true")
    assert "not empty" in cli.refusal("fit", *TINY, "--run_dir", tmp_path, "--resume")
    for _ in range(2):
        cli.text("fit", *TINY, "--total_steps=64")
    assert sorted(path.name for path in tmp_path.glob("logs/plain/*")) == ["version_0", "version_1"]


def test_a_run_without_checkpoints_still_saves_its_agent(cli, train):
    run = train("--trainer.enable_checkpointing=false")
    assert bimpala.load(run).origin.steps == 256 and not (run / "checkpoints").exists()
    assert "last.ckpt is missing" in cli.refusal("fit", "--resume", run)


def test_a_resume_refuses_other_settings_and_a_damaged_checkpoint(cli, small_run):
    shutil.copytree(small_run, "run")
    same = ["fit", *TINY, "--tape.every=3", "--resume", "run"]
    assert "optimizer.lr = 0.5: the run has 0.001" in cli.refusal(*same, "--optimizer.lr=0.5")
    assert "recorder" in cli.refusal(*same, "--recorder=null")
    os.truncate("run/checkpoints/last.ckpt", 1000)
    assert "damaged" in cli.refusal("fit", "--resume", "run")
    Path("run/checkpoints/last.ckpt").unlink()
    assert "last.ckpt is missing" in cli.refusal("fit", "--resume", "run")


def test_a_config_as_people_save_it_reads_like_a_clean_one(cli, tmp_path):
    text = "base: Quickstart\ntotal_steps: 25e6\noptimizer: {lr: 5E-4}\ndata: {num_envs: 064, env: {game: Heist}}\n"
    (tmp_path / "mine.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    with pytest.raises(SystemExit):
        cli.run("fit", "--config", "mine.yaml", "--print_config")
    read = dict(flatten(yaml.safe_load(cli.capsys.readouterr().out)))
    assert [read[key] for key in ("total_steps", "optimizer.lr", "data.num_envs", "data.gamma")] == [
        25e6,
        5e-4,
        64,
        config_file.read(config.bundled()["quickstart"])["data"]["gamma"],
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold settings"),
        ("base: ppo\ndata: {}\ndata: {}", "line 3 is not valid YAML: found duplicate key"),
        ("base: mine.yaml", "its own base"),
        ("base: ppo\nformat: 99", "upgrade"),
        ("base: ppo\nmodel: &m [*m]", "expands"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{9 * f'*a{i},'}]\n" for i in range(11)) + "? *a11\n: 1",
            "expands",
        ),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{9 * f'*a{i},'}]}}\n" for i in range(11)),
            "expands",
        ),
        ("base: ppo\nonly_if: {when: maze}", "only_if must be a list"),
        ("base: ppo\ntrainer: fast", "trainer"),
        ("base: ppo\ntotal_steps: !!python/name:os.system", "not valid YAML"),
    ],
)
def test_a_bad_config_gets_one_line(cli, tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(text)
    assert cause in cli.refusal("fit", "--config", "mine.yaml")
