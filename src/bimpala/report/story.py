"""The head of a page on a failure or its cure: what is wrong, why, what was done, and how sure that is."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bimpala.analyses.answers import Attributed
from bimpala.analyses.behaviours import BUILT_IN
from bimpala.report import findings
from bimpala.report.contents import Contents
from bimpala.report.examination import Examination
from bimpala.report.retraining.account import Account

_SELDOM = 0.1  # of the training levels


class Line(NamedTuple):
    """An answer to one of a reader's questions, and the section that has its evidence."""

    question: str
    answer: str
    section: str | None


def story(contents: Contents, accounts: Sequence[Account]) -> list[Line]:
    asked = contents.examination.asked
    if not accounts and not (asked and contents.answers):
        return []
    lines = [_fault(contents.examination)]
    fitting = [each for each in contents.answers if asked and each.settings.kind == asked.kind] or contents.answers
    if fitting:
        lines.append(Line("Why", " ".join(_why(fitting[0])), "behaviour"))
    else:
        lines.append(Line("Why", "This page has no attribution of a behaviour, so it names no cause.", None))
    if not accounts:
        return [*lines, Line("What was done", "Nothing yet: this page has no retrained run to test that cause.", None)]
    first = accounts[0]
    return [
        *lines,
        Line("What was done", " ".join([first.done, *first.chosen]), None),
        Line("What came of it", first.outcome, "retraining"),
        Line("How sure that is", first.sure, None),
        Line("What follows", first.follows, None),
    ]


def _fault(examination: Examination) -> Line:
    usual = examination.usual
    asked = examination.asked
    if asked is None or asked.agent.solved.high >= usual.agent.solved.low:
        return Line("How it plays", findings.result(examination), "result")
    answer = (
        f"The agent solves {usual.agent.solved.mean:.0%} of {usual.name}, but only {asked.agent.solved.mean:.0%} of "
        f"{asked.name}. Random actions solve {asked.random.solved.mean:.0%} of those."
    )
    return Line("What is wrong", answer, "result")


def _why(answer: Attributed) -> Iterator[str]:
    """The cause first, and then the evidence."""
    finding = answer.finding()
    assert finding is not None
    kinds = answer.kinds
    found = {each.kind: each for each in (*kinds.supporting, *kinds.opposing)} if kinds else {}
    helps = answer.settings.behaviour in BUILT_IN  # of a user's measure, it is not known which way is better
    name = f"“{answer.settings.behaviour}”"
    cured = [(cure, found[cure.kind]) for cure in answer.cures or ()]
    levels = kinds.levels if kinds else 0
    for _, kind in cured:
        if helps and kind.levels < _SELDOM * levels:
            yield f"It seldom met levels where {kind.kind}, and those are the ones that teach it better."
    yield f"The evidence is an attribution of {name}." if cured else f"An attribution of {name} names no cause."
    yield finding.details[""][0]
    yield f"Training left it at {answer.output:+.2f}, the sum of many scores that mostly cancel: one for each level."
    for cure, kind in cured:
        yield (
            f"Levels where {kind.kind} {cure.aim} it most clearly. They were {kind.levels / levels:.1%} of the "
            f"{levels:,} in training and scored {kind.score:+.3g} together, against {kind.others:+.2g} for an equal "
            "number of the others."
        )
    if kinds and not cured:
        yield kinds.sentence()
    if not answer.is_of_all_training():
        yield f"This one covers a part only. {finding.sentence}"
