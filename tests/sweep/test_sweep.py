"""Sweeps of tiny runs. Most train in the tests' own process, which saves a worker's imports."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest
import yaml
from forked import Forked
from training import ROOT, same_weights, wait_for

import bimpala
from bimpala import InputError, Run, analyses, envs
from bimpala.compare import compare_runs
from bimpala.training.arms import bundled, read_plan
from bimpala.training.trainer import FitCLI

pytestmark = pytest.mark.usefixtures("blank_figures")

BASE = {
    "base": "quickstart",
    "total_steps": 128,
    "model": {"network": {"channels": 4, "hidden": 8}},
    "data": {"num_envs": 8, "rollout_steps": 8, "minibatch_size": 32, "overlap": False, "env.max_size": 5},
    "held_out": {"levels": 8, "max_steps": 6, "times": 1},
} | dict.fromkeys(["recorder", "tape", "attention_maps", "spectra"])
ODD = "=fast $lr$ ü"
ARMS = {
    "usual": {},
    ODD: {"optimizer.lr": 0.05},
    "relu": {"model": {"network": {"gate": "relu"}}, "data.env.min_size": 5, "total_steps": 192},
}


def config(arms, seeds=(1, 2), **settings):
    return BASE | settings | {"sweep": {"seeds": list(seeds), "arms": arms}}


def written(content, file=Path("sweep.yaml")):
    file.write_text(yaml.safe_dump(content, sort_keys=False))
    return file


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    return bimpala.sweep(config(ARMS), out=tmp_path_factory.mktemp("sweep"), jobs=0)


@pytest.fixture
def folder(done, cli):
    return shutil.copytree(done.folder, Path("out"))


def test_a_run_of_a_sweep_has_the_weights_that_fit_gives(done, tmp_path):
    assert [run.path.name for run in done.arms[ODD].values()] == [f"{ODD}-1", f"{ODD}-2"]
    alone = bimpala.fit(written(BASE, tmp_path / "a.yaml"), ARMS[ODD] | {"seed_everything": 2}, run_dir=tmp_path / "a")
    assert same_weights(alone, done.arms[ODD][2]) and not same_weights(alone, done.arms["usual"][2])


def test_the_comparison_scores_every_arm_on_the_controls_levels_that_none_has_met(done, folder, cli, monkeypatch):
    played = []
    evaluate_on = envs.evaluation.evaluate_on

    def noted(agent, levels, env, *others):
        played.append((levels, env.min_size))
        return evaluate_on(agent, levels, env, *others)

    monkeypatch.setattr("bimpala.compare.scoring.evaluate_on", noted)
    result = cli.json("sweep", "--config", written(config(ARMS)), "--out", folder, "--jobs", 0)
    ((levels, min_size),) = set(played)
    env = done.arms["usual"][1].env
    assert min_size is None and not any(run.met().includes(env, levels).any() for run in done.runs)

    usual, fast, relu = groups = result["groups"]
    assert [(group["label"], group["scored_at"]) for group in groups] == [("usual", 128), (ODD, 128), ("relu", 192)]
    for group in groups:
        agents = [bimpala.load(run) for run in group["runs"]]
        returns = [[each.rewards.sum() for each in envs.play(a, levels, env=env, max_steps=6)] for a in agents]
        assert group["scores"] == pytest.approx([sum(own) / len(own) for own in returns])
        assert group["curves"]["held_out"]["mean"][-1] == group["score"]["mean"]
        assert group["parameters"] == sum(weight.numel() for weight in agents[0].parameters())
        assert group["random"]["mean"] == evaluate_on(envs.random_policy(env), levels, env, 6).mean_return.mean
    assert (usual["difference"], fast["paired"], relu["paired"]) == (None, True, False)
    assert relu["difference"]["mean"] == pytest.approx(relu["score"]["mean"] - usual["score"]["mean"])

    (saved,) = (folder / "analyses").iterdir()
    assert analyses.load(saved).data == result
    assert f"{relu['parameters'] / usual['parameters']:.2f} times" in str(analyses.load(saved))
    assert pd.read_csv(saved / "scores.csv")["agent"].tolist() == ["usual", f"'{ODD}", "relu"]
    for given in ([folder], sorted(folder.iterdir())):
        assert compare_runs(given).to_json()["groups"] == groups


def test_run_again_it_trains_only_what_is_unfinished(done, folder):
    shutil.rmtree(folder / "usual-2")
    (folder / "relu-1" / "finished.json").unlink()
    assert sum(len(group.runs) for group in compare_runs([folder], score="training").groups) == 4
    before = stamps(folder / "usual-1")
    again = bimpala.sweep(config(ARMS), out=folder, jobs=0)
    assert stamps(folder / "usual-1") == before
    assert all(same_weights(*pair) for pair in zip(again.runs, done.runs, strict=True))


@pytest.mark.parametrize("change", [{"optimizer.lr": 0.1}, {"total_steps": 256}, {"held_out.levels": 9}])
def test_a_folder_whose_arm_has_changed_is_refused(folder, change):
    before = stamps(folder)
    with pytest.raises(InputError, match=next(iter(change))):
        bimpala.sweep(config({"usual": change}, seeds=[3]), out=folder, jobs=0)
    assert stamps(folder) == before


def test_one_failed_run_is_named_and_the_others_are_compared(cli):
    file = written(config({"bad": {"optimizer.lr": 1e30}, "good": {}}, seeds=[1]))
    status, out, err = cli.run("sweep", "--config", file, "--jobs=0", "--json", "--set", "total_steps=64")
    result = json.loads(out)
    assert status == 1 and "bad-1" in err.splitlines()[-1] and "not finite" in result["failed"]["bad-1"]
    assert [(group["label"], group["scored_at"]) for group in result["groups"]] == [("good", 64)]
    assert "Traceback" in Path("logs/sweep/output/bad-1.txt").read_text()


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"optimizer.lrr": 1}, "lrr"),
        ({"model.network.crop": 8}, "crop"),  # this and the next are refused only as a fit starts
        ({"recorder": {"layers": ["nothing"]}}, "nothing"),
        ({"trainer.devices": 2}, "one device"),
        ({"seed_everything": 4}, "seed_everything"),
    ],
)
def test_every_arm_is_checked_before_any_trains(cli, wrong, named):
    message = cli.refusal("sweep", "--config", written(config({"good": {}, "last": wrong})), "--out=out")
    assert "'last'" in message and named in message and not Path("out").exists()


@pytest.mark.parametrize(
    "section",
    [
        {"arms": {"../up": {}}},
        {"arms": {"": {}}},
        {"arms": {"a": {}, "A": {}}},
        {"arms": {"a\nb": {}}},
        {"arms": {"x" * 300: {}}},
        {"arms": ["a"]},
        {"arms": {}},
        {"arms": {"a": {}}, "seeds": 3},
        {"arms": {"a": {}}, "seeds": [1, 1]},
        {"arms": {"a": {}}, "seed": [1]},
        {"arms": dict.fromkeys(range(50)), "seeds": list(range(50))},
        None,
    ],
)
def test_a_sweep_that_is_wrongly_written_is_refused(cli, section):
    cli.refusal("sweep", "--config", written(BASE | {"sweep": section}))
    assert not Path("logs").exists()


def test_fit_sends_a_sweep_to_the_right_command(cli):
    assert "bimpala sweep" in cli.refusal("fit", "--config", written(config({"a": {}})))


def test_arms_begin_at_a_runs_weights_and_do_not_meet_its_levels_again(folder):
    parent = Run(folder / "usual-1")
    further = {"from": parent, "sweep": {"seeds": [1], "arms": {"on": {}}}}
    (run,) = bimpala.sweep(further, out="further", jobs=0).runs
    assert same_weights(run.kept_agent_file(0), parent)
    assert len(run.met().levels) > 1.5 * len(parent.met().levels)

    (again,) = bimpala.sweep({"base": run, "sweep": further["sweep"]}, out="again", jobs=0).runs
    assert same_weights(again, run)
    shutil.copy(folder / "usual-2" / "agent.safetensors", parent.agent_file)
    with pytest.raises(InputError, match="other weights"):
        bimpala.sweep(further, out="further", jobs=0)


OWN = """
import gymnasium
from torch import nn

gymnasium.register("Own-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=20)


class Network(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, frames):
        outputs = super().forward(frames)
        return outputs[:, :2], outputs[:, 2]
"""


def test_a_users_own_network_and_task_are_scored_and_a_stored_run_needs_leave_to_import(cli, monkeypatch):
    Path("swept.py").write_text(OWN)
    monkeypatch.syspath_prepend(Path.cwd())
    own = {"model.network": "swept.Network", "data.env.id": "swept:Own-v0", "data.rollout_steps": 8}
    small = {"base": "gymnasium", "total_steps": 256, "recorder": None, "held_out": {"levels": 2}}
    section = {"seeds": [1], "arms": {"own": own}}
    (group,) = analyses.sweep(small | {"sweep": section}, out="out", jobs=0)["groups"]
    assert group["parameters"] == 15 and group["random"]["mean"] > 5

    assert "--allow_import swept" in cli.refusal("compare", "out")
    assert cli.json("compare", "out", "--allow_import", "swept")["groups"] == [group]
    further = written({"from": "out/own-1", "sweep": {"seeds": [1], "arms": {"on": {}}}})
    assert "--allow_import swept" in cli.refusal("sweep", "--config", further)
    assert cli.json("sweep", "--config", further, "--allow_import", "swept", "--jobs=0")["score"] == "held_out"


@pytest.mark.parametrize(
    ("name", "pair"),
    [("gates", ("bilinear", "relu")), ("figure4", ("maze-bilinear", "maze-relu-matched"))],
)
@pytest.mark.pinned
def test_a_bundled_sweep_has_a_relu_arm_of_the_bilinear_ones_size(name, pair):
    assert name in bundled()
    arms = {arm.name: arm for arm in read_plan(name, (), None, ()).arms}
    networks = [FitCLI(arms[arm].layers, arms[arm].words).model.network for arm in pair]
    sizes = [sum(weight.numel() for weight in network.parameters()) for network in networks]
    assert [network.options["gate"] for network in networks] == ["bilinear", "relu"]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def started(file, *options):
    command = [sys.executable, "-m", "bimpala", "sweep", "--config", file, "--out=out", *options]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return Forked(command, env=os.environ | {"PYTHONPATH": path}, text=True, start_new_session=True, **pipes)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=lambda stop: stop.name)
def test_a_sweep_that_is_killed_leaves_no_process_and_run_again_gives_the_same_numbers(cli, stop):
    stalled = {"trainer.callbacks": [{"class_path": "plugins.Accident", "init_args": {"kind": "stall", "step": 5}}]}
    file = written(config({"usual": {}, "other": stalled | {"optimizer.lr": 0.05}}, total_steps=256))
    Path("out").mkdir()
    Path("out/FUSE").touch()
    process = started(file, "--jobs=1")
    wait_for(lambda: not Path("out/FUSE").exists() or process.poll() is not None)
    workers = psutil.Process(process.pid).children(recursive=True)
    assert "in use" in cli.refusal("sweep", "--config", file, "--out=out")
    process.send_signal(stop)
    assert process.wait(60) == {signal.SIGKILL: -9, signal.SIGINT: 130}[stop]
    wait_for(lambda: workers and all(map(gone, workers)), seconds=10)
    assert Run("out/usual-1").finished and Run("out/other-1").checkpoint.exists() and not Run("out/other-1").finished

    resumed, whole = (cli.json("sweep", "--config", file, "--out", out, "--jobs=0") for out in ("out", "whole"))
    for first, second in zip(resumed["groups"], whole["groups"], strict=True):
        assert all(map(same_weights, first.pop("runs"), second.pop("runs"))) and first == second


@pytest.mark.slow
def test_a_run_whose_process_dies_does_not_stop_the_others(done, cli):
    dying = {"trainer.callbacks": [{"class_path": "plugins.Accident", "init_args": {"kind": "SIGKILL", "step": 1}}]}
    Path("out").mkdir()
    Path("out/FUSE").touch()
    with pytest.raises(bimpala.RunError, match=r"dying-1.*died"):
        bimpala.sweep(config({"dying": dying, "usual": {}}, seeds=[1]), out="out", jobs=1)
    assert same_weights("out/usual-1", done.arms["usual"][1]) and not psutil.Process().children()


@pytest.mark.slow
def test_submitit_trains_the_same_weights_and_a_failure_is_named(done, cli):
    pytest.importorskip("submitit")
    content = config({"usual": {}, "bad": {"optimizer.lr": 1e30}}, seeds=[1])
    content["sweep"]["slurm"] = {"cluster": "local", "timeout_min": 10, "wrong": 1}
    assert "wrong" in cli.refusal("sweep", "--config", written(content), "--out=out")
    del content["sweep"]["slurm"]["wrong"]
    with pytest.raises(bimpala.RunError, match="bad-1: the loss"):
        bimpala.sweep(content, out="out")
    assert same_weights("out/usual-1", done.arms["usual"][1])
