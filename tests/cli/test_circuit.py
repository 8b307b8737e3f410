import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import bimpala
from bimpala import analyses, envs
from bimpala.analyses import scenes
from bimpala.analyses.subject import Subject
from bimpala.eigen.circuits.regions import regions
from bimpala.envs.geometry import Geometry
from bimpala.envs.maze import Maze, render
from bimpala.nn import MLP

LEVEL = ("--level", 1_000_009)


@pytest.mark.usefixtures("blank_figures")
def test_the_numbers_are_those_of_the_frame_that_was_played(cli, quickstart_run):
    agent = bimpala.load(quickstart_run)
    frame = envs.play(agent, [LEVEL[1]], max_steps=2, seed=4)[0].frames[1]
    logits = agent(frame[None])[0][0].detach()
    asked = ("--action", "left", "--versus", "up", "--nodes", 5)
    found = cli.json("circuit", quickstart_run, *LEVEL, "--step", 1, "--seed", 4, *asked, "--out", "a")
    assert found["output"] == pytest.approx(float(logits[0] - logits[2]), abs=1e-6) and found["residual"] < 1e-9
    assert sum(region["score"] for region in found["regions"].values()) + found["base"] == pytest.approx(
        found["output"]
    )
    assert sum(region["area"] for region in found["regions"].values()) == pytest.approx(1)
    assert len(found["nodes"]) == 6 and found["interventions"]["nodes"] == 5

    Image.fromarray(frame).save("frame.png")
    name = found["nodes"][-1]["node"]
    text = cli.text("circuit", quickstart_run, "--image", "frame.png", *asked, "--node", name, "--out", "b")
    assert f"What feeds {name}" in text
    assert analyses.load("b")["edges"] == found["edges"]
    assert analyses.load("b").table().node.tolist() == [row["node"] for row in found["nodes"]]


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize("asked", [["--action=up", "--versus=left"], ["--value"], ["--centred"]])
def test_a_nodes_command_accounts_for_its_eigenvalue(cli, quickstart_run, asked):
    nodes = cli.json("circuit", quickstart_run, *asked, "--nodes", 1, "--out", "a")["nodes"]
    assert len(nodes) == 2
    for node in nodes if asked == ["--value"] else [row for row in nodes if row["site"] == "fc"]:
        answer = cli.json(*shlex.split(node["attribute"])[1:], "--out", node["site"])
        assert answer["output"] == pytest.approx(node["eigenvalue"], rel=1e-4)
        assert answer["residual"] < 1e-2


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_relu_nodes_command_attributes_its_channel_on_the_same_frame(cli, train):
    run = train("--total_steps=64", "--model.network.gate=relu")
    node = next(row for row in cli.json("circuit", run, "--level=3", "--out=a")["nodes"] if row["site"] != "fc")
    agent = bimpala.load(run)
    cache = agent.run_with_cache(envs.play(agent, [3], max_steps=1)[0].frames)[1]
    answer = cli.json(*shlex.split(node["attribute"])[1:], "--out", "b")
    assert answer["output"] == pytest.approx(float(cache[node["site"]][0, node["channel"]].sum()), rel=1e-4)


@pytest.mark.usefixtures("blank_figures")
def test_a_mean_circuit_takes_the_frames_of_its_action_or_of_a_behaviour(quickstart_run, tmp_path):
    mean = analyses.circuit(quickstart_run, levels=2, max_steps=40, frames=5, nodes=3, out=tmp_path / "a")
    logits = bimpala.load(quickstart_run)(mean.result.frames)[0].detach()
    assert [list(envs.MOVES)[i] for i in logits.argmax(1)] == [mean["action"]] * mean["frames"]
    assert mean["output"] == pytest.approx(float(logits.amax(1).mean()), abs=1e-6)
    corner = analyses.circuit(quickstart_run, behaviour="corner", frames=3, action="up", nodes=3, out=tmp_path / "b")
    assert "Over 3 frames of the behaviour corner" in str(corner) and "@" not in corner["chosen"]


def test_the_frames_of_a_mean_circuit_are_distinct_ones_from_whole_episodes(quickstart_run, monkeypatch):
    monkeypatch.setattr(scenes, "_STEPS_AT_ONCE", 1)
    subject = Subject.open(quickstart_run)
    levels = subject.choose_levels(3)
    episodes = envs.play(subject.agent, levels.levels, max_steps=12)
    played = {frame.tobytes() for episode in episodes for frame in episode.frames}
    every, two = (scenes.Scene.of_action(subject, "value", levels, 12, most, seed=0).frames for most in (99, 2))
    assert sorted(frame.tobytes() for frame in every) == sorted(played)
    assert np.array_equal(two, every[:2])


def test_the_figures_name_the_action_the_nodes_and_their_places(quickstart_run, tmp_path):
    found = analyses.circuit(quickstart_run, level=LEVEL[1], nodes=1, out=tmp_path)
    assert list(found.pictures) == ["circuit", "filters"]
    figure = found.plot()
    words = "\n".join(text.get_text() for axis in figure.axes for text in axis.texts)
    assert f"favours “{found['action']}”" in figure.get_suptitle() and "remainder" in words
    for node in found["nodes"]:
        assert f"{node['filter'].partition('/')[2]}:  {node['score']:+.3g}" in words and (node["place"] or "") in words


def test_an_mlps_inputs_have_names(tmp_path):
    names = ["cart position", "$cart velocity^", "pole angle", "pole $velocity$"]
    found = analyses.circuit(MLP(names, actions=2, hidden=4), env=envs.Gymnasium("CartPole-v1"), out=tmp_path)
    assert set(found["inputs"]) == set(names) and list(found.pictures) == ["circuit"]
    assert sum(found["inputs"].values()) + found["base"] == pytest.approx(found["output"])


def test_regions_are_where_the_frame_has_them():
    maze = Maze.from_text("M..\n.#.\n##C", backgrounds=False)
    edits = {"cheese": maze.with_cheese(None), "other floor": maze.with_walls((6, 7))}
    edits["path"] = maze.with_walls((7, 8), (8, 8), (8, 7))
    for name, edited in edits.items():
        changed = np.ptp(render([maze, edited]).astype(int), axis=0).any(axis=2)
        assert regions(torch.tensor(changed).double(), maze, Geometry())[name].share > 0.75


def test_bad_input_is_refused_and_writes_nothing(cli, quickstart_run):
    agent = Path(quickstart_run, "agent.safetensors")
    for words, why in (
        (["--level=1", "--levels=2"], "give either"),
        (["--step=1", "--image=a.png"], "give either"),
        (["--level=1", "--start_level=2"], "give either"),
        (["--frames=2"], "only with --levels"),
        (["--max_steps=2"], "only with --levels"),
        (["--node=fc/99"], "unknown node"),
        (["--value", "--versus=up"], "do not go with the value"),
        (["--nodes=0"], "nodes must be between"),
        (["--levels=2", "--frames=0"], "frames must be between"),
        (["--step=-1"], "step must be between"),
    ):
        assert why in cli.refusal("circuit", agent, *words, "--out=a")
    assert "two actions" in cli.refusal(
        "attribute", quickstart_run, "--eigenvalue=0", "--value", "--versus=up", "--out=a"
    )
    assert not list(Path().iterdir())
