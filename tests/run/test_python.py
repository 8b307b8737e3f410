"""Runs made from Python: by `bimpala.fit`, and by a Trainer of the user's own."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from plugins import Colours, Confident, MeanColour
from training import ROOT, ROUNDING, TINY, imbalance, same_weights, starting_from

import bimpala
from bimpala import Agent, InputError, Run, dual
from bimpala.callbacks import HeldOut, SpectraLogger
from bimpala.compare import compare_runs
from bimpala.envs import ProcGen
from bimpala.ppo import PPO, Rollouts

SIZES = {"num_envs": 4, "rollout_steps": 8, "minibatch_size": 16, "passes": 1}
pytestmark = pytest.mark.usefixtures("cli", "blank_figures")  # in a folder of its own


def tiny(kind=Agent, **options):
    return kind(channels=2, hidden=4, **options)


def fit(module, folder="run", env=None, sizes=SIZES, ckpt_path=None, **options):
    options = {"enable_progress_bar": False, "enable_model_summary": False} | options
    trainer = Trainer(accelerator="cpu", default_root_dir=folder, **options)
    trainer.fit(module, Rollouts(env, **sizes), ckpt_path=ckpt_path)
    return trainer


def test_fit_returns_the_run_that_the_command_makes(small_run):
    overrides = dict(word[2:].split("=") for word in TINY[1:]) | {"total_steps": 512.0, "tape.every": np.int64(3)}
    run = bimpala.fit(ROOT / "tests" / "plain.yaml", overrides | {"held_out": None, "data.env": ProcGen}, run_dir="a")
    assert run == Run("a") and same_weights(run, small_run) and run.config == Run(small_run).config
    assert (run.agent(step=100).origin.steps, run.env.backgrounds) == (64, False)
    assert run.curves["losses/entropy"].steps.tolist() == list(range(64, 513, 64))
    with pytest.raises(InputError, match="not a run folder"):
        Run("nowhere")


def test_a_plain_trainer_makes_a_run_that_every_command_takes_and_that_resumes(cli):
    torch.backends.cudnn.allow_tf32 = True
    for folder, epochs in (("run", 2), ("whole", None)):
        seed_everything(3)
        module = PPO(tiny(), total_steps=np.int64(128))
        trainer = fit(module, folder, max_epochs=epochs, logger=CSVLogger("csv"), callbacks=[dual.Tape(every=2)])
    assert (trainer.gradient_clip_val, torch.backends.cudnn.allow_tf32, module.run) == (0.5, False, Run("whole"))
    cli.text("fit", "--resume", "run")
    assert same_weights("run", "whole")
    (group,) = compare_runs([Run("run")]).groups
    assert (group.game, group.label, group.scored_at) == ("maze", "bilinear", 128)
    assert not cli.json("report", "whole", "--level=1", "--max_steps=2", "--replay")["skipped"]


@pytest.mark.filterwarnings("ignore:max_epochs = 1000 is Lightning's default")
@pytest.mark.parametrize(("given", "expected"), [(None, 5000), (-1, 5000), (999, 999)])
def test_only_a_limit_that_the_user_gave_shortens_a_run(given, expected):
    module = PPO(MeanColour(), total_steps=32 * 5000)
    module.on_before_backward = lambda _: setattr(module.trainer, "should_stop", True)
    assert fit(module, env=Colours(), max_epochs=given).max_epochs == expected


def test_a_second_fit_goes_on_and_a_second_trainer_overwrites_nothing():
    module = PPO(MeanColour(), total_steps=64)
    trainer = fit(module, env=Colours())
    module.total_steps = 128
    trainer.fit(module, trainer.datamodule)
    assert Run("run").curves["losses/entropy"].steps.tolist() == [32, 64, 96, 128]
    before = Path("run/agent.safetensors").read_bytes()
    with pytest.warns(UserWarning, match="already holds a run"):
        other = fit(PPO(MeanColour(), total_steps=32), env=Colours()).lightning_module.run
    assert Path("run/agent.safetensors").read_bytes() == before and other.agent(into=MeanColour()).origin.steps == 32


def test_an_extra_loss_is_logged_recorded_and_replayed():
    module = Confident(MeanColour(), total_steps=192, weight=0.25)
    fit(module, env=Colours(), callbacks=[dual.Recorder(["logits"]), dual.Tape(every=4)])
    assert Run("run").curves["losses/extra_loss"].values.min() > 0
    question = dual.decision(bimpala.load("run", into=MeanColour()), Colours().make_level(1).frame)
    whole = dual.decision(module.network, Colours().make_level(1).frame, site="network")
    options = {"env": Colours(), "replay": True}
    (recorded,) = dual.attribute("run", question, env=Colours())
    for given in (module, Confident(weight=0.25)):
        replayed, network = dual.attribute("run", [question, whole], module=given, **options)
        assert replayed.drift == 0 and imbalance(recorded, replayed, network) < ROUNDING
        assert replayed.supporting[0].score == pytest.approx(recorded.supporting[0].score, rel=1e-5)
    with pytest.raises(InputError, match="Confident added to this run's loss"):
        dual.attribute("run", question, **options)
    with pytest.raises(InputError, match="drifted"):
        dual.attribute("run", question, module=Confident(weight=0.26), **options)
    assert Confident.load_from_checkpoint("run/checkpoints/last.ckpt", network=MeanColour()).weight == 0.25


def test_an_extra_loss_must_have_a_number_for_each_sample():
    class Averaged(PPO):
        def extra_loss(self, batch, logits, value):
            return value.mean()

    with pytest.raises(InputError, match=r"one number a sample, shaped \[16\], not \[\]"):
        fit(Averaged(MeanColour(), total_steps=32), env=Colours())


def test_subclasses_that_change_nothing_lose_nothing(cli):
    Ours, Network, Maze = (type("Mine", (kind,), {}) for kind in (PPO, Agent, ProcGen))
    fit(Ours(tiny(Network), total_steps=64), env=Maze(backgrounds=False), callbacks=[dual.Tape()])
    answer = cli.json("attribute", "run", "--replay", "--action=stay", "--top=1")
    logits = bimpala.load("run")(Maze(backgrounds=False).make_level(1_000_000).frame[None])[0][0]
    assert answer["drift"] == 0 and answer["output"] == pytest.approx(
        logits[[4, *range(9, 15)]].mean().item(), abs=1e-6
    )


def test_subclasses_that_compute_something_else_are_never_taken_for_ours():
    class Doubled(Agent):
        def forward(self, frames):
            return tuple(2 * output for output in super().forward(frames))

    class Shifted(ProcGen):
        def make_level(self, level):
            return super().make_level(level + 1)

    fit(PPO(tiny(Doubled), total_steps=32), env=Shifted())
    with pytest.raises(InputError, match="into"):
        bimpala.load("run")
    with pytest.raises(InputError, match="trained in Shifted"):
        _ = Run("run").env


def test_lightnings_callbacks_see_the_metrics_and_a_checkpoint_gives_the_module_back(frames):
    best = ModelCheckpoint("best", monitor="charts/held_out_solved", mode="max")
    stopping = EarlyStopping("charts/held_out_return", mode="max", patience=1, min_delta=99)
    module = PPO(tiny(gate="silu"), total_steps=320, clip=0.3)
    trainer = fit(module, callbacks=[best, stopping, HeldOut(levels=1, times=5, max_steps=2)])
    assert trainer.current_epoch == 3 and best.best_model_score is not None
    loaded = PPO.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert loaded(frames)[0].allclose(module(frames)[0]) and loaded.hparams.clip == loaded.clip == 0.3
    assert PPO.load_from_checkpoint(best.best_model_path).network.options["gate"] == "silu"
    with pytest.raises(InputError, match="gate = silu, but this one has bilinear"):
        PPO.load_from_checkpoint(best.best_model_path, network=tiny())


def test_a_checkpoint_that_holds_code_is_not_run():
    class Trap:
        def __reduce__(self):
            return Path("sprung").touch, ()

    torch.save({"state_dict": {}, "trap": Trap()}, "trap.ckpt")
    for kind in (PPO, bimpala.probes.Probe):
        with pytest.raises(Exception, match="Weights only"):
            kind.load_from_checkpoint("trap.ckpt")
    assert not Path("sprung").exists()


def test_a_checkpoint_in_a_loggers_own_folder_resumes_its_run():
    def parts():
        return {"logger": CSVLogger("run", name="mine"), "callbacks": [ModelCheckpoint(), dual.Tape()]}

    first = fit(PPO(tiny(), total_steps=128), max_epochs=2, **parts())
    fit(PPO(tiny(), total_steps=128), ckpt_path=first.checkpoint_callback.best_model_path, **parts())
    assert Run("run").curves["losses/entropy"].steps.tolist() == [32, 64, 96, 128] and not Path("run/runs").exists()


def test_another_programs_checkpoint_is_not_overwritten():
    (theirs := Path("run/checkpoints/last.ckpt")).parent.mkdir(parents=True)
    theirs.write_text("theirs")
    with pytest.warns(UserWarning, match="stays as it is"):
        fit(PPO(tiny(), total_steps=32))
    assert theirs.read_text() == "theirs"


def test_ckpt_path_branches_a_run_and_leaves_it_as_it_was(cli, train, small_run, frames):
    keeping = "--trainer.callbacks=[{class_path: ModelCheckpoint, init_args: {save_top_k: -1, filename: '{epoch}'}}]"
    run = train("--total_steps=512", "--tape.every=3", keeping, "--trainer.max_epochs=5")
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    cli.text("fit", "--ckpt_path", run / "checkpoints/extra/epoch=2.ckpt", "--run_dir=branch", "--trainer.max_epochs=8")
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    assert same_weights("branch", small_run) and len(Run("branch").curves["losses/entropy"].steps) == 8
    (answer,) = dual.attribute("branch", dual.decision(bimpala.load("branch"), frames[0]))
    assert answer.samples == 512 and imbalance(answer) < ROUNDING


def test_a_watching_callback_that_fails_only_warns(monkeypatch):
    monkeypatch.setattr("bimpala.callbacks.held_out.evaluate_on", lambda *_, **__: 1 / 0)
    monkeypatch.setattr("bimpala.callbacks.spectra.survey", lambda *_: [][0])
    module = PPO(tiny(), total_steps=64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(module, callbacks=[HeldOut(), SpectraLogger()])
    said = " ".join(str(warning.message) for warning in caught)
    assert "HeldOut failed" in said and "SpectraLogger failed" in said
    assert module.env_steps == 64 and module.network.training


def test_a_run_started_from_an_agent_is_labelled_by_its_network(train, small_run, tmp_path):
    assert compare_runs([train(base=starting_from(small_run, tmp_path, TINY))]).groups[0].label == "bilinear"


def test_a_run_of_an_earlier_release_that_logged_to_csv_has_its_curves(small_run):
    Path("run/logs").mkdir(parents=True)
    shutil.copy(small_run / "config.yaml", "run")
    Path("run/logs/metrics.csv").write_text("losses/entropy,other,step\n2.5,,64\n,1,64\n1.5,,128\n")
    assert [part.tolist() for part in Run("run").curves["losses/entropy"]] == [[64, 128], [2.5, 1.5]]


def test_numpys_integers_are_integers(small_run, frames):
    one, agent = np.int64(1), bimpala.load(small_run)
    bimpala.save(Agent(channels=one, hidden=one + 1, crop=np.int32(32)), "a.safetensors")
    assert bimpala.load("a.safetensors").options["crop"] == 32
    assert dual.layer_output(agent, "fc", frames[:1], one).labels == ["output 1 of fc"]
    assert dual.eigenvalue(agent, "fc", "value", index=one).labels[0].startswith("eigenvalue 1 of")
    assert bimpala.analyses.evaluate(agent, levels=one, start_level=one, max_steps=one, seed=one)["levels"] == 1
    with pytest.raises(InputError, match="whole number"):
        Rollouts(num_envs=2.5)
