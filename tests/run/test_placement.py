"""What a fit does to a folder: in each second call, and over random sequences of calls."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from lightning import Callback, Trainer, seed_everything
from plugins import Colours, MeanColour
from training import ROUNDING, SMALL, imbalance, same_weights

import bimpala
from bimpala import InputError, Run, dual
from bimpala.ppo import PPO, Rollouts
from bimpala.run.claim import claimed

pytestmark = [pytest.mark.usefixtures("cli"), pytest.mark.filterwarnings("ignore:.*already holds a run")]


class Killed(Exception):
    pass


class Fuse(Callback):
    """Ends a fit in the middle of its second iteration, while it is lit."""

    lit = False

    def on_train_start(self, trainer, module):
        self.first = trainer.global_step

    def on_train_batch_end(self, trainer, *_):
        if self.lit and trainer.global_step == self.first + 3:
            raise Killed


def new_trainer(root, history):
    callbacks = [Fuse(), *([dual.Recorder(["logits"]), dual.Tape()] if history else [])]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", default_root_dir=root, callbacks=callbacks, **quiet)


def new_data(**options):
    return Rollouts(Colours(), num_envs=2, rollout_steps=4, minibatch_size=4, passes=1, **options)


def fit(trainer, module, data, killed=False, ckpt_path=None):
    trainer.callbacks[0].lit = killed
    try:
        trainer.fit(module, data, ckpt_path=ckpt_path)
    except Killed:
        assert killed


def saved(run):
    parts = ["config.yaml", "curves.jsonl", "agent.safetensors", "agents/*", "checkpoints/last.ckpt", "history/*/*/*"]
    return {file: file.read_bytes() for part in parts for file in run.path.glob(part)}


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize(
    "same", ["", "model", "data", "trainer", "trainer model", "trainer data", "trainer model data"]
)
def test_a_second_fit_resumes_the_first_or_leaves_it_alone(same, checkpoint, killed, history):
    def parts():
        return {"trainer": new_trainer("root", history), "model": PPO(MeanColour(), total_steps=16), "data": new_data()}

    first, root = parts(), Run("root", check=False)
    fit(*first.values(), killed)
    before = saved(root)
    trainer, module, data = (parts() | {name: first[name] for name in same.split()}).values()
    module.total_steps = 32
    if "trainer" in same and not checkpoint and (killed or same != "trainer model data"):
        with pytest.raises(InputError, match="make a new Trainer"):
            fit(trainer, module, data)
        assert saved(root) == before and not Path("root/runs").exists()
        return

    fit(trainer, module, data, ckpt_path=root.checkpoint if checkpoint else None)
    resumed = checkpoint or "trainer" in same
    assert module.run == (root if resumed else Run("root/runs/version_0"))
    assert module.run.curves["losses/entropy"].steps.tolist() == [8, 16, 24, 32]
    kept = {file: content for file, content in before.items() if not resumed or file.parent.name == "agents"}
    assert kept.items() <= saved(root).items()
    if history:
        question = dual.decision(module.network, Colours().make_level(1).frame)
        for replay in (False, True):
            (answer,) = dual.attribute(module.run, question, env=Colours(), replay=replay)
            assert answer.samples == 32 and answer.base + answer.attributed == pytest.approx(answer.output, abs=1e-6)


class Notebook(RuleBasedStateMachine):
    """Cells run in any order. Each run's files stay as they are, except while that run goes further."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir="."))
        self.trainer = new_trainer(self.root, history=True)
        self.module = PPO(MeanColour(), total_steps=16)
        self.data = new_data()
        self.checkpoints = []

    def runs(self):
        return [Run(file.parent) for file in sorted(self.root.rglob("config.yaml"))]

    @rule(history=st.booleans(), model=st.booleans(), data=st.booleans(), killed=st.booleans())
    def new_trainer(self, history, model, data, killed):
        self.trainer = new_trainer(self.root, history)
        self.again(model, data, killed)

    @rule(model=st.booleans(), data=st.booleans(), killed=st.booleans(), longer=st.just(8) | st.just(0))
    def again(self, model, data, killed, longer=0):
        self.module = PPO(MeanColour(), total_steps=16) if model else self.module
        self.module.total_steps += longer
        self.data = new_data() if data else self.data
        self.train(killed, None)

    @rule()
    def reset_the_weights(self):
        self.module.network.logits.reset_parameters()

    @precondition(lambda self: self.checkpoints)
    @rule(which=st.integers(0, 9), gamma=st.sampled_from([0.999, 0.5]), killed=st.booleans())
    def load_a_checkpoint(self, which, gamma, killed):
        self.trainer = new_trainer(self.root, history=False)
        self.module = PPO(MeanColour(), total_steps=48)
        self.data = new_data(gamma=gamma)
        self.train(killed, self.checkpoints[which % len(self.checkpoints)])

    def train(self, killed, checkpoint):
        before = {run: (saved(run), run.curves["losses/entropy"], run.settings["data.gamma"]) for run in self.runs()}
        try:
            fit(self.trainer, self.module, self.data, killed, checkpoint)
        except InputError:
            written = None
        else:
            written = self.module.run
        if written and written.checkpoint.exists():
            self.checkpoints.append(written.checkpoint.with_name(f"{len(self.checkpoints)}.ckpt"))
            shutil.copy(written.checkpoint, self.checkpoints[-1])
        for run, (files, curve, gamma) in before.items():
            if run != written:
                assert saved(run) == files
                continue
            agents = {file: content for file, content in files.items() if file.parent.name == "agents"}
            assert agents.items() <= saved(run).items() and run.settings["data.gamma"] == gamma
            steps = run.agent(into=MeanColour()).origin.steps
            assert steps >= int(max(agents).stem)
            last_kept = curve.steps <= int(max(agents).stem)
            assert run.curves["losses/entropy"].values[: last_kept.sum()].tolist() == curve.values[last_kept].tolist()
            if steps == int(max(agents).stem):
                assert run.agent_file.read_bytes() == agents[max(agents)]


TestNotebook = Notebook.TestCase
TestNotebook.settings = settings(
    max_examples=6,
    stateful_step_count=6,
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def test_a_run_that_is_going_on_is_neither_resumed_nor_joined():
    first = new_trainer("root", history=False)
    fit(first, module := PPO(MeanColour(), total_steps=8), data := new_data())
    with claimed(Run("root"), resume=True), pytest.raises(InputError, match="still going"):
        fit(first, module, data)
    with claimed(Run("free", check=False), resume=False):
        fit(new_trainer("free", history=False), module, data)
    assert module.run == Run("free/runs/version_0")


def test_runs_that_share_a_data_module_are_those_of_a_new_one_with_the_seed_of_their_start():
    seed_everything(1)
    shared = new_data(overlap=True)
    for name, seed in (("a", 1), ("b", 7), ("c", 7)):
        seed_everything(seed)
        data = new_data(overlap=True) if name == "c" else shared
        fit(new_trainer(name, history=False), PPO(MeanColour(), total_steps=32, anneal=True), data)
    assert torch.equal(*(bimpala.load(name, into=MeanColour()).logits.weight for name in "bc"))
    assert Run("b").config["seed_everything"] == 7
    assert Run("b").curves["charts/learning_rate"].values == pytest.approx([5e-4, 3.75e-4, 2.5e-4, 1.25e-4])


def test_a_run_takes_the_seed_that_is_set_as_it_starts():
    seed_everything(3)
    data = new_data()
    seed_everything(7)
    fit(new_trainer("late", history=False), PPO(MeanColour(), total_steps=8), data)
    assert Run("late").config["seed_everything"] == 7


def maze_data(first):
    env = bimpala.envs.ProcGen(start_level=first, num_levels=50, backgrounds=False)
    return Rollouts(env, num_envs=2, rollout_steps=2, minibatch_size=4, passes=1)


def test_weights_take_their_training_levels_to_a_new_run_and_a_run_keeps_its_range():
    network = bimpala.Agent(channels=2, hidden=4, stride=4)
    fit(new_trainer("first", history=False), PPO(network, total_steps=4), maze_data(1_000_000))
    with pytest.raises(InputError, match="cannot go on with start_level = 0, since its games hold 1000000"):
        fit(new_trainer("moved", False), PPO(network, total_steps=8), maze_data(0), ckpt_path=Run("first").checkpoint)
    fit(new_trainer("second", history=False), PPO(bimpala.load("first"), total_steps=4), maze_data(1_000_050))
    fresh = PPO(bimpala.Agent(channels=2, hidden=4, stride=4), total_steps=8)
    fit(new_trainer("second", history=False), fresh, maze_data(1_000_050), ckpt_path=Run("second").checkpoint)
    assert Run("second").agent().origin.steps == 8
    assert Run("second").task.levels.held_out(10).start == 1_000_100


def test_weights_that_name_no_levels_leave_none_held_out(quickstart_run):
    torch.save(bimpala.load(quickstart_run).state_dict(), "bare.pt")
    run = bimpala.fit((), [*SMALL[1:], "--total_steps=64", "--weights_from=bare.pt"], start_from=quickstart_run)
    assert run.task.levels is None and run.met() is None


def test_a_milestones_agent_is_there_before_its_checkpoint(monkeypatch):
    trainer = new_trainer("root", history=False)
    found = []
    monkeypatch.setattr(trainer, "save_checkpoint", lambda *_, **__: found.append(max(Run("root").saved_agents())))
    trainer.callbacks[1:] = [each for each in trainer.callbacks[1:] if type(each).__name__ != "ModelCheckpoint"]
    trainer.callbacks.append(bimpala.run.writer.RunWriter())
    fit(trainer, PPO(MeanColour(), total_steps=16), new_data())
    assert found == [8, 16]


def test_from_begins_a_new_run_with_the_weights_and_the_settings_of_another(cli, quickstart_run):
    source = Run(shutil.copytree(quickstart_run, "source"))
    before = saved(source)
    cli.text(
        "fit", "--from", source, "--total_steps=128", "--optimizer.lr=1e-3", "--run_dir=new", "--trainer.max_epochs=1"
    )
    run = Run("new")
    assert same_weights(run.saved_agents()[0], source) and not same_weights(run, source) and saved(source) == before
    changed = {key for key, value in run.settings.items() if value != source.settings[key]}
    assert changed == {"total_steps", "optimizer.lr", "weights_from", "trainer.max_epochs", "seed_everything"}
    shutil.rmtree(source)
    cli.text("fit", "--resume", run, "--trainer.max_epochs=2")
    (answer,) = dual.attribute(run, dual.decision(run.agent(), run.env.make_level(1).frame), replay=True)
    assert answer.samples == 128 and imbalance(answer) < ROUNDING
    assert "does not fit" in cli.refusal("fit", "--from", run, "--model.network.hidden=8", "--run_dir=other")
    assert "does not go with --run_dir" in cli.refusal("fit", "--resume", run, "--run_dir=other")
    assert not Path("other").exists()


def test_an_agent_of_four_moves_in_a_game_of_fifteen_is_told_so(quickstart_run):
    data = Rollouts(bimpala.envs.ProcGen(max_size=7, backgrounds=False), num_envs=2, rollout_steps=2, minibatch_size=4)
    with pytest.raises(InputError, match=r"four_moves true.*--from"):
        fit(new_trainer("root", history=False), PPO(bimpala.load(quickstart_run)), data)


def test_an_input_is_found_beside_its_config_and_else_in_the_working_folder():
    Path("sub").mkdir()
    for file, level in (("sub/drop.csv", 11), ("drop.csv", 99), ("more.csv", 1_000_005)):
        Path(file).write_text(f"level\n{level}\n")
    Path("sub/c.yaml").write_text("base: quickstart\ndata:\n  env: {without_levels: drop.csv, more_of: more.csv}\n")
    run = bimpala.fit("sub/c.yaml", [*SMALL[1:], "--total_steps=64"], run_dir="run")
    assert (run.env.without_levels, run.env.more_of) == ([11], [1_000_005])
    assert run.task == run.agent().origin.task == dual.replay.experience.Experience(run).settings.task
    assert run.config["data"]["init_args"]["env"] == {
        "class_path": run.task.class_path,
        "init_args": run.task.init_args,
    }
    assert run.task.levels.held_out(10).start == 1_000_006


def test_a_trainer_of_ones_own_is_deterministic_while_it_trains():
    class Looks(PPO):
        def on_before_backward(self, loss):
            self.found = torch.are_deterministic_algorithms_enabled()

    fit(new_trainer("root", history=False), module := Looks(MeanColour(), total_steps=8), new_data())
    assert module.found and not torch.are_deterministic_algorithms_enabled()
