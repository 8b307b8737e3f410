"""The command, on a corridor whose useless button pays by mistake."""

import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import tasks
from pages import text_of
from training import ROOT, SMALL

import bimpala
from bimpala import analyses, dual
from bimpala.envs.kinds import parse_kind

BUTTON = {"data.env.id": "Button-v0", "data.num_envs": 32, "data.rollout_steps": 16, "data.passes": 2, "held_out": None}
BUTTON |= {"total_steps": 4096, "optimizer.lr": 0.02, "spectra": None, "data.env.action_names": ["back", "on", "press"]}
pytestmark = pytest.mark.usefixtures("blank_figures")


def train_button(folder, pay, **changes):
    settings = BUTTON | {"data.env.kwargs": {"pay": pay}} | changes
    return bimpala.fit("gymnasium", settings, run_dir=folder)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return train_button(tmp_path_factory.mktemp("faulty"), pay=3)


@pytest.fixture(scope="module")
def tried(faulty):
    return analyses.diagnose(faulty, levels=100, trial=True, seeds=[1, 2], jobs=0)


def test_it_names_the_steps_that_pay_by_mistake(faulty, tried):
    steps = dual.training_steps(faulty)
    paying = (steps["action"] == 2) & (steps["variant"] == 1)
    assert tried["verdict"] == "taught" and (parse_kind(tried["kind"]).holds(steps) == paying).all()
    (cause,) = tried.result.causes
    assert (cause.paid, cause.elsewhere, cause.prize, cause.delay) == (3, 0, 1, 0)
    lines = str(tried).splitlines()
    assert len(lines) <= 20 and "(action 2 is press)" in lines[0]
    assert list(tried.result.sections()) == ["Verdict", "What", "When", "Evidence", "Try", "Trial"]


def test_the_habits_course_ends_where_the_agent_is(tried):
    account = tried.result.causes[0].account
    assert account.first == pytest.approx(1 / 3, abs=0.02) and account.last > 0.8
    assert account.values[-1] == pytest.approx(account.last, abs=0.02) and account.suspected > account.change / 2


def test_where_the_credit_of_rewards_does_not_bear_a_rule_out_the_scores_of_its_steps_can(faulty, tried, monkeypatch):
    table = dual.Attribution.table
    monkeypatch.setattr(dual.Attribution, "table", lambda *given, **named: table(*given, **named).assign(credit=0.0))
    found = analyses.diagnose(faulty, levels=100).result
    assert found.kind == tried["kind"] and "These steps pushed the habit by +" in str(found)


def test_the_trial_trains_without_those_rewards_beside_a_control(tried):
    trial = tried.result.trial
    assert trial.supported and min(trial.control) > 0.5 > 0.1 > max(trial.remedy)
    control, remedy = (bimpala.Run(Path(trial.folder, f"{arm}-2")).settings for arm in ("control", "remedy"))
    differing = {key for key in control if control[key] != remedy[key]} - {"trainer.default_root_dir"}
    assert differing == {"data.without_rewards"}


def test_a_trial_that_fails_takes_the_verdict_back(tried):
    found = tried.result.after(replace(tried.result.trial, supported=False))
    assert (found.verdict, found.kind, found.refuted) == ("no_cause_found", None, "taught")
    assert "The trial does not support this" in found.sections()["Verdict"][0]


@pytest.mark.parametrize("kind", ["action == 2", "door != 'open'", "door == '$(true) `true` \\ \"'"])
def test_advice_is_untested_until_a_trial_and_gives_the_option_to_type(tried, kind):
    remedy = replace(tried.result.remedy, settings={"data.without_rewards": kind})
    advice, caution = replace(tried.result, remedy=remedy, trial=None).sections()["Try"]
    assert "untested" in caution and not any("untested" in line for line in tried.result.sections()["Try"])
    typed = subprocess.check_output(f"printf '%s\\n' {advice.partition(': ')[2]}", shell=True, text=True)
    assert typed.splitlines() == ["--data.without_rewards", kind]


def test_a_saved_diagnosis_reads_the_same_and_draws_again(tried, blank_figures):
    loaded = analyses.load(tried.folder)
    assert loaded.result == tried.result and len(loaded.plot().axes) == 4


def test_a_diagnosis_leads_the_report(faulty, tried, tmp_path):
    page = bimpala.report.write_report(faulty, tmp_path / "report.html", levels=[1])
    text = text_of(page.path)
    assert text.index("The trial supports that") < text.index("A level is one layout")
    assert "plays better than random" not in text  # though its return is far higher


def test_a_habit_that_the_user_names_is_traced_to_the_same_rewards(faulty, tried, cli):
    found = cli.json("diagnose", faulty, "--action=press", "--levels=20")
    assert (found["verdict"], found["kind"]) == ("taught", tried["kind"]) and found["symptom"]["value"] > 0.8


def test_a_healthy_agent_has_no_failure_and_an_untrained_one_is_not_taught(tmp_path):
    assert analyses.diagnose(train_button(tmp_path / "healthy", 0), levels=100)["verdict"] == "no_failure"
    young = analyses.diagnose(train_button(tmp_path / "young", 0.01, total_steps=512), levels=100)
    assert (young["verdict"], young["kind"]) == ("no_cause_found", None)
    assert young.result.remedy.settings == {"total_steps": 1024}


def test_a_toll_is_named_though_the_agent_no_longer_pays_it(tmp_path):
    run = train_button(tmp_path, 0, **{"data.env.kwargs": {"pay": 0, "toll": 2}})
    found = analyses.diagnose(run, levels=100).result
    (cause,) = found.causes
    assert cause.paid == -2 and "action == 1" in cause.kind
    assert cause.account.last < cause.account.first / 2 and cause.account.suspected < 0


def test_a_run_that_chose_its_mazes_is_traced_through_those_very_mazes(train, cli):
    chosen = ["--data.env.num_levels=50", "--data.env.vary_start=true", "--data.env.more_of=size == 7"]
    found = cli.json("diagnose", train(*chosen, base=SMALL), "--action=left", "--levels=20", "--max_steps=4")
    assert found["account"]["values"][-1] == pytest.approx(found["account"]["last"], abs=1e-3)


def test_stable_baselines3_is_diagnosed_from_its_records_and_its_trial_is_the_users(cli):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    from bimpala.dual import sb3

    env = make_vec_env(tasks.Button, 16, seed=0, env_kwargs={"pay": 3})
    model = PPO("MlpPolicy", env, n_steps=32, batch_size=256, n_epochs=2, learning_rate=0.02, seed=0, device="cpu")
    model.learn(3072, callback=sb3.Recorder("run"))
    found = analyses.diagnose("run", levels=50, env=tasks.Button(pay=3))
    assert (found["verdict"], found["kind"]) == ("taught", "action == 2 and variant == 1")
    assert "a trial is yours to run" in str(found)
    assert "yours to run" in cli.refusal("diagnose", "run", "--trial")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--action=press", "--behaviour=return"], "either --action or --behaviour"),
        (["--seeds", "1"], "only with --trial"),
        (["--action=jump"], "jump"),
        (["--test_on=CartPole-v1"], "observations"),
        (["--kind", "weather == 3"], "weather"),
    ],
)
def test_a_bad_option_is_refused(faulty, cli, words, reason):
    assert reason in cli.refusal("diagnose", faulty, "--levels=20", *words)


def test_a_run_in_which_no_episode_ended_is_refused(train, cli):
    one_step = ["--total_steps=2", "--data.num_envs=2", "--data.rollout_steps=1", "--data.minibatch_size=2"]
    run = train("--data.env.min_size=7", *one_step, base=SMALL)
    assert "no episode ended" in cli.refusal("diagnose", run, "--levels=20", "--max_steps=2")


def test_an_agent_without_a_history_is_refused(cli):
    assert "not a run folder" in cli.refusal("diagnose", "maze")


@pytest.mark.slow
def test_the_study_runs_at_a_tiny_size(cli, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = runpy.run_path(str(ROOT / "scripts" / "diagnoses.py"))
    assert script["main"](["--tiny", "--out=o", "--worlds", "maze_bump", "lift_upwards", "kiln_twice"]) == 0
    assert "| `kiln_twice` |" in Path("o/results.md").read_text()
