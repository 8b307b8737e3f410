"""A diagnosis in sentences, each under a label. The verdict is first."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bimpala.diagnosis.accounts import Account
from bimpala.diagnosis.causes import Cause
from bimpala.diagnosis.failures import NOTABLE, Failure
from bimpala.diagnosis.lacks import Lack
from bimpala.diagnosis.named import Symptom
from bimpala.diagnosis.timing import Timing
from bimpala.diagnosis.trial import Trial
from bimpala.display.parts import estimate
from bimpala.display.words import counted

if TYPE_CHECKING:
    from bimpala.diagnosis.result import Diagnosis

Lines = Iterator[str]
_MOSTLY = 0.8
_LABEL = 10  # characters
_MOST_SETTINGS = 2  # that are worth printing


def lines(found: "Diagnosis") -> Lines:
    for label, sentences in sections(found).items():
        for number, sentence in enumerate(sentences):
            yield f"{'' if number else f'{label}:':{_LABEL}}{sentence}"


def sections(found: "Diagnosis") -> dict[str, list[str]]:
    """The sentences under each label that has any."""
    parts = {
        "Verdict": [_verdict(found)],
        "What": _what(found),
        "When": _when(found),
        "Evidence": _evidence(found),
        "Try": _advice(found),
        "Trial": _trial(found.trial, found.symptom) if found.trial else (),
    }
    return {label: listed for label, sentences in parts.items() if (listed := list(sentences))}


def _verdict(found: "Diagnosis") -> str:
    if found.verdict == "no_failure":
        return "no failure."
    if found.refuted:
        return f"no cause found. The trial does not support this first verdict: {_claim(found, found.refuted)}."
    if found.verdict == "no_cause_found":
        return "no cause found in the experience."
    return f"{_claim(found, found.verdict)}.{' The trial supports that.' if found.trial else ''}"


def _claim(found: "Diagnosis", verdict: str) -> str:
    if verdict == "taught":
        places = [f"where {cause.kind}{_action_in(cause.kind, found.actions)}" for cause in found.causes]
        what = "the habit was" if found.symptom else "the failures were"
        return f"{what} taught by the rewards for steps " + ", and for steps ".join(places)
    levels = f"levels where {found.lack.kind}" if found.lack else "some levels"
    if verdict == "seldom_met":
        return f"training seldom met {levels}"
    return f"the agent has forgotten how to solve {levels}"


def _action_in(kind: str, names: Sequence[str]) -> str:
    """A condition has an action's number, which says less than its name."""
    numbers = re.findall(r"\baction == (\d+)", kind)
    return "".join(f" (action {each} is {names[int(each)]})" for each in numbers if names[int(each)] != each)


def _what(found: "Diagnosis") -> Lines:
    if found.symptom:
        yield from _symptom(found.symptom, found.tested)
        return
    yield f"The agent fails {found.failed:.1%} of {found.tested}. Random actions fail {found.failed_at_random:.0%}."
    if found.solved_means:
        yield f"The task does not say what solves it, so an episode counts as solved if {found.solved_means}."
    for number, failure in enumerate(found.failures):
        yield _failure(failure, is_first=not number)


def _symptom(symptom: Symptom, tested: str) -> Lines:
    if not symptom.is_action:
        yield f"The behaviour {symptom.name} is {symptom.value:+.3g}."
        return
    yield f"It takes action {symptom.name} in {symptom.value:.1%} of its steps, on {tested}."
    if symptom.where:
        there = f"{symptom.there:.0%} of the steps where {symptom.where}"
        yield f"That is {there}, and {symptom.elsewhere:.0%} of the rest."


def _failure(failure: Failure, is_first: bool) -> str:
    share = f"{failure.failed / failure.levels:.0%}"
    if failure.where:
        levels = f"{failure.levels:,} {'' if is_first else 'other '}levels"
        place = f"It fails {share} of the {levels} that begin with {failure.where}"
    else:
        place = "The failed levels have nothing clear in common" if is_first else f"It fails {share} of the rest"
    if failure.timed_out >= _MOSTLY:
        ending = "In those failures, time runs out"
    elif failure.timed_out <= 1 - _MOSTLY:
        ending = "Those failures end before time runs out"
    else:
        ending = f"Time runs out in {failure.timed_out:.0%} of those failures"
    if failure.action is None:
        return f"{place}. {ending}."
    shares = f"{failure.action_share:.0%} of their steps, against {failure.usual_share:.0%} in solved episodes"
    return f"{place}. {ending}. Action {failure.action} makes up {shares}."


def _when(found: "Diagnosis") -> Lines:
    accounts = [cause.account for cause in found.causes] if found.account is None else [found.account]
    for number, account in enumerate(accounts, 1):
        habit = f"Habit {number}" if len(accounts) > 1 else "The habit"
        first, most, end = map(_rounded, (account.reached(0.1), account.reached(0.9), account.steps[-1]))
        yield (
            f"{habit} is measured as {account.habit}. That went from {account.first:.2f} to {account.last:.2f}, "
            f"mostly between training steps {first} and {most}, of {end}."
        )
    if found.timing and found.failures:
        yield from _course(found.timing, has_habit=bool(accounts))


def _course(timing: Timing, has_habit: bool) -> Lines:
    if timing.agents and timing.was_lost:
        step, best = timing.best
        yield (
            f"At step {_rounded(step)} it solved {best:.0%} of such levels. It had lost half of that lead by step "
            f"{_rounded(timing.lost_by)}, and now solves {timing.agents.solved[-1]:.0%}."
        )
    elif timing.agents:
        step, best = timing.best
        yield f"Where it fails most, its best checkpoint is that of step {_rounded(step)}, which solves {best:.0%}."
    if not has_habit and not timing.was_lost:
        third, fourth = timing.last_quarters
        state = "was still improving" if timing.was_improving else "had levelled off"
        solved = f"{third:.0%} of its episodes in its third quarter, and {fourth:.0%} in its last"
        yield f"Training {state}: it solved {solved}."


def _rounded(step: int) -> str:
    return f"{int(float(f'{step:.2g}')):,}"


def _evidence(found: "Diagnosis") -> Lines:
    if found.verdict == "no_failure":
        yield f"Less than {NOTABLE:.0%} is not diagnosed. To look elsewhere, use --kind, --test_on or --action."
    elif found.causes:
        for number, cause in enumerate(found.causes, 1):
            yield from _cause(cause, f"{number}. " if len(found.causes) > 1 else "")
    else:
        if found.lack:
            yield _lack(found.lack)
        if found.account:
            yield _account(found.account, has_suspect=False)
        yield _acquittal(found)


def _cause(cause: Cause, number: str) -> Lines:
    late = f", {counted(cause.delay, 'step')} later," if cause.delay else ""
    ends = " and ended the episode unsolved" if cause.ends >= _MOSTLY else ""
    others = "" if cause.elsewhere == cause.paid else f" A typical other step paid {_amount(cause.elsewhere)}."
    prize = "" if cause.prize is None else f" Solving paid {_amount(cause.prize)}."
    steps = f"{cause.steps:,} training steps where {cause.kind}"
    yield f"{number}The {steps} paid{late} {_amount(cause.paid)}{ends}.{others}{prize}"
    if cause.gained is not None and cause.usual is not None:
        yield _temptation(cause.paid, cause.gained, cause.usual)
    yield _account(cause.account, has_suspect=True)


def _temptation(paid: float, failed: float, solved: float) -> str:
    adds = f"such steps add {_amount(failed)} to a failed episode's return, and {_amount(solved)} to a solved one's"
    return f"So {'failing pays' if paid > 0 else 'solving costs'}: {adds}."


def _amount(reward: float) -> str:
    return f"{float(f'{reward:.2g}'):+g}" if reward else "0"


def _account(account: Account, has_suspect: bool) -> str:
    source = "rewards" if account.of_rewards else "steps"
    part = account.suspected if has_suspect else account.solving
    whose = f"These {source}" if has_suspect else f"The {source} that solved an episode"
    pushes = f"{part:+.2f}, and the rest of training by {account.change - part:+.2f}"
    return f"{whose} pushed the habit by {pushes}. The two add up to its change."


def _lack(lack: Lack) -> str:
    met = f"Such levels were {lack.met:,} of training's {lack.episodes:,} episodes ({lack.met / lack.episodes:.1%})."
    if lack.score is not None:
        return f"{met} Few as they were, they moved it the right way, by {lack.score:+.2g}."
    if lack.failures is None:
        return met
    return (
        f"{met} It fails {lack.failed:.0%} of them, which is {lack.failures:.0%} of its failures. "
        f"By the end, training failed {lack.elsewhere:.0%} of its other episodes."
    )


def _acquittal(found: "Diagnosis") -> str:
    rare = "" if found.lack or found.verdict == "forgotten" else ", and no rare kind of level explains it"
    if not found.rules:
        return f"No kind of step was found to pay anything, apart from solving{rare}."
    did = "accounts for the habit" if found.symptom else "both makes failing pay and raised its moves there"
    return f"Of {counted(found.rules, 'rule')} found in the rewards, none {did}{rare}."


def _advice(found: "Diagnosis") -> Lines:
    if (remedy := found.remedy) is None:
        return
    advice = f"Train {'again' if remedy.from_start else 'on'} {remedy.words}"
    if found.causes and not found.refuted:
        advice = f"Find what pays those steps in the environment, and fix it. Or {advice.lower()}"
    if 0 < len(remedy.settings) <= _MOST_SETTINGS:
        command = "fit" if remedy.from_start else "fit --from RUN"
        options = " ".join(f"--{key} {_quoted(str(value))}" for key, value in remedy.settings.items())
        advice += f", by giving `{command}`: {options}"
    yield advice if ":" in advice else f"{advice}."
    if not remedy.settings:
        yield "This advice is untested. bimpala did not train this run, so a trial is yours to run."
    elif found.trial is None:
        yield "This advice is untested. Add --trial to train new agents with it and without it."


def _quoted(text: str) -> str:
    """For a shell. Double quotes read better around a text that has single ones, if nothing is special inside them."""
    if "'" in text and not re.search(r'["$`\\]|!(?!=)', text):
        return f'"{text}"'
    return shlex.quote(text)


def _trial(trial: Trial, symptom: Symptom | None) -> Lines:
    is_share = symptom is None or symptom.is_action
    spec = ".1%" if is_share else "+.3g"

    treated, control = (format(np.mean(values), spec) for values in (trial.remedy, trial.control))
    if symptom is None:
        yield f"Agents trained with the remedy fail {treated} of the levels, and those trained without it {control}."
    else:
        what = f"the share of action {symptom.name}" if is_share else f"the behaviour {symptom.name}"
        yield f"In agents trained with the remedy {what} is {treated}, and in those trained without it {control}."
    difference = estimate(trial.difference, "+.1%" if is_share else spec)
    outcome = "supports the advice" if trial.supported else "does not support the advice"
    interval = " Brackets hold the 95% interval." if len(trial.seeds) > 1 else ""
    yield f"Over {counted(len(trial.seeds), 'seed')} the difference is {difference}, which {outcome}.{interval}"
