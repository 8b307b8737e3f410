import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bimpala
from bimpala import analyses
from bimpala.envs import ProcGen
from bimpala.nn import SITES, Origin
from bimpala.probes import Concept, Examples, Probe, ProbeData, fit_probe
from bimpala.storage.tensors import fingerprint

pytestmark = pytest.mark.usefixtures("blank_figures")

AGENT, SMALL = "small.safetensors", ("--cell", 7, 7, "--pairs", 40)
QUICK = ("--levels", 2, "--max_steps", 3, "--remove", 2)


@pytest.fixture(autouse=True)
def agent(cli):
    torch.manual_seed(0)
    agent = bimpala.Agent(channels=4, hidden=8)
    agent.origin = Origin(bimpala.envs.ProcGen("maze", backgrounds=False).as_task())
    bimpala.save(agent, AGENT)
    return agent


def scalars(folder, tag):
    return EventAccumulator(str(folder)).Reload().Scalars(tag)


def test_probe_prints_saves_and_logs_one_table(cli, agent, blank_figures):
    with blank_figures.painted():
        text = cli.text("probe", AGENT, *SMALL)
    (folder,) = Path("analyses/small").glob("probe-cheese_at-7-7-*")
    saved = json.loads((folder / "result.json").read_text())
    assert tuple(saved["sites"]) == SITES and saved["weights"] == fingerprint(agent.state_dict())
    rows = {line.split()[0]: line.split()[1:] for line in text.splitlines() if line.strip()}
    logged = scalars(folder / "tensorboard", "f1/shuffled")
    for (site, row), event in zip(saved["sites"].items(), logged, strict=True):
        controls = [row["controls"][name]["f1"] for name in ("shuffled", "untrained", "pixels")]
        assert rows[site] == [f"{score:.3f}" for score in (row["f1"], row["accuracy"], row["auroc"], *controls)]
        assert (SITES[event.step], event.value) == (site, pytest.approx(controls[0]))
        assert Probe.load(folder / "probes" / f"{site}.safetensors").scores["auroc"] == row["auroc"]


def test_probe_takes_frames_and_labels_from_another_game(cli):
    frames = np.stack([ProcGen("coinrun").make_level(level).frame for level in range(100)])
    np.savez("bright.npz", frames=frames, labels=frames.mean(axis=(1, 2, 3)), levels=np.arange(100))
    row = cli.json("probe", AGENT, "--examples", "bright.npz", "--sites", "STEM")["sites"]["stem"]
    assert row["r2"] > 0.9 > 0.3 > row["controls"]["shuffled"]["r2"]
    (file,) = Path("analyses/small").glob("probe-bright-*/probes/stem.safetensors")
    assert "not fitted to a built-in" in cli.refusal("explain", AGENT, "--probe", file)


def test_no_table_replaces_another_and_each_loads_as_it_was(agent):
    examples = Concept(cell=(7, 7)).examples(ProcGen.of(agent), pairs=20)
    others = Examples(examples.frames, ~examples.labels, examples.levels, source=examples.source)
    asked = [{"examples": examples}, {"examples": examples, "seed": 1}, {"examples": others}]
    made = [analyses.probe(AGENT, sites=["fc"], **options) for options in asked]
    assert len({each.folder for each in made}) == 3
    for each in made:
        assert analyses.load(each.folder).result == each.result


def test_a_saved_probe_is_not_tested_in_another_mode(cli, agent):
    fit_probe(agent, Concept(cell=(7, 7)).examples(ProcGen.of(agent), pairs=20), "fc").save("fc.safetensors")
    assert "fitted in easy mode" in cli.refusal("explain", AGENT, "--probe", "fc.safetensors", "--mode", "hard")


def test_an_agent_without_a_game_is_probed_only_in_one_that_is_named(cli):
    bimpala.save(bimpala.Agent(channels=4, hidden=8), "bare.safetensors")
    for command in ("probe", "explain"):
        assert "names no game" in cli.refusal(command, "bare.safetensors")
    assert cli.json("probe", "bare.safetensors", *SMALL, "--sites", "fc", "--game", "maze")["concept"] == "cheese_at"
    with pytest.raises(bimpala.InputError, match="names no game"):
        ProbeData(agent="bare.safetensors")
    assert ProbeData(agent="bare.safetensors", game="maze").env.game == "maze"
    with pytest.raises(bimpala.InputError, match="settles"):
        ProbeData(agent="bare.safetensors", examples="mine.npz", pairs=20)


def test_explain_plays_as_long_as_the_runs_own_tests(small_run):
    run = shutil.copytree(small_run, Path("run"))
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["held_out"] = {"class_path": "bimpala.callbacks.HeldOut", "init_args": {"max_steps": 2}}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    found = analyses.explain(run, cell=(7, 7), pairs=20, site="fc", levels=2, remove=1)
    assert found.result.max_steps == 2
    pairs = Concept(cell=(7, 7)).contrasts(bimpala.Run(run).env, pairs=4)
    assert bimpala.probes.explain(bimpala.load(run), found.result.fitted, pairs, k=1).max_steps == 2
    assert analyses.load(found.folder).result == found.result


@pytest.mark.slow
def test_explain_gives_the_same_from_a_saved_probe_and_draws_every_figure(cli, blank_figures):
    with blank_figures.painted():
        data = cli.json("explain", AGENT, *SMALL, *QUICK, "--site", "stage1")
    (folder,) = Path("analyses/small").glob("explain-cheese_at-7-7-stage1-*")
    assert data["residual"] < 1e-4 and len(data["singular_values"]) == 4 and data["gate"] == "stage1.block1.gate"
    for ranking, key in (
        ("eigenfilters", lambda e: -e["contribution"]),
        ("eigenfilters_by_importance", lambda e: -abs(e["importance"])),
    ):
        assert data[ranking] == sorted(data[ranking], key=key)
    pictures = [np.asarray(Image.open(file)) for file in folder.glob("*.png")]
    assert len(pictures) == 6 and all(picture.std() > 5 for picture in pictures)
    text = cli.text("explain", AGENT, *QUICK, "--probe", folder / "probe.safetensors", "--out", "again")
    assert analyses.load("again").result == analyses.load(folder).result
    assert all(f"{row['treated']['mean']:.3f}" in text and row["verdict"] in text for row in data["interventions"])


def test_explain_reads_one_class_at_fc_and_does_not_steer(cli):
    data = cli.json("explain", AGENT, *QUICK, "--concept", "next_move", "--label", "UP", "--site", "fc", "--pairs", 60)
    assert data["residual"] < 1e-4 and (data["label"], data["skip_share"], data["components_for_90"]) == ("up", 0, 1)
    assert {row["intervention"] for row in data["interventions"]} == {"removal", "patching"}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (("probe", AGENT, "--sites", "stage3"), "unknown site"),
        (("probe", AGENT, "--cell", 8, 15), "outside the easy world"),
        (("probe", AGENT, "--pairs", 0), "pairs must be between"),
        (("probe", AGENT, "--seed", -1), "seed must be between"),
        (("probe", AGENT, "--examples", AGENT), "as a .npz file"),
        (("probe", AGENT, "--examples", "none.npz"), "none.npz"),
        (("probe", AGENT, "--examples", "none.npz", "--pairs", 20), "settles --pairs"),
        (("probe", AGENT, "--examples", "none.npz", "--game", "heist"), "settles --game"),
        (("explain", AGENT, "--concept", "distance", "--strength", 2), "is for steering"),
        (("explain", "maze_relu"), "relu gate"),
        (("explain", AGENT, "--site", "stem"), "no gate writes straight to stem"),
        (("explain", AGENT, "--concept", "next_move"), "needs a --label"),
        (("explain", AGENT, "--levels", 1), "levels must be between"),
        (("explain", AGENT, "--remove", 0), "eigenfilters to remove must be"),
        (("explain", AGENT, "--strength", "nan"), "strength must be between"),
        (("explain", AGENT, "--patch", "nowhere"), "unknown site"),
        (("explain", AGENT, "--probe", AGENT), "not a probe file"),
    ],
)
def test_bad_input_is_refused_and_saves_nothing(cli, argv, message):
    assert message in cli.refusal(*argv)
    assert not Path("analyses").exists()


def fit(cli, *overrides):
    data = ("--data.agent", AGENT, "--data.pairs", 40, "--data.cell", "[7, 7]", "--data.site", "stage2.block0")
    return cli.run("fit", "--config", "probe_cheese", "--run_dir", "run", *data, "--model.ridge", "1e-2", *overrides)


def slowly(optimiser, parameters, **options):
    return optimiser(parameters, **options | {"max_iter": 4, "max_eval": 25})


def test_fit_saves_a_probe_only_once_it_has_descended_to_the_one_that_is_solved_for(cli, agent, monkeypatch):
    monkeypatch.setattr(torch.optim, "LBFGS", partial(slowly, torch.optim.LBFGS))
    status, _, error = fit(cli, "--trainer.max_epochs", 1)
    assert status != 0 and "has not converged" in error
    assert not Path("run/probe.safetensors").exists()
    assert "test/f1" not in EventAccumulator("run").Reload().Tags()["scalars"]
    assert fit(cli, "--trainer.max_epochs", 16, "--resume")[0] == 0
    examples = Concept(cell=(7, 7)).examples(ProcGen.of(agent), pairs=40)
    trained, solved = Probe.load("run/probe.safetensors"), fit_probe(agent, examples, "stage2.block0", ridge=1e-2)
    assert (trained.weight - solved.weight).norm() < 1e-3 * solved.weight.norm()
    assert trained.scores == solved.scores
    assert scalars("run", "test/f1")[-1].value == pytest.approx(solved.scores["f1"])
    assert len(scalars("run", "validation/auroc")) == 16 and scalars("run", "train/gradient")[-1].value < 1e-3
    loaded = Probe.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert loaded.weight.equal(trained.weight) and (loaded.site, loaded.ridge) == ("stage2.block0", 1e-2)
