"""A diagnosis: what goes wrong, when it arose, the verdict, its evidence, and what to try."""

from dataclasses import dataclass, replace

import pandas as pd

from bimpala import viz
from bimpala.diagnosis import wording
from bimpala.diagnosis.accounts import Account
from bimpala.diagnosis.causes import Cause
from bimpala.diagnosis.failures import Failure, worst_of
from bimpala.diagnosis.lacks import Lack
from bimpala.diagnosis.named import Symptom
from bimpala.diagnosis.remedies import Remedy
from bimpala.diagnosis.timing import Timing
from bimpala.diagnosis.trial import Trial
from bimpala.display import Parts
from bimpala.results.result import Figures, Result


@dataclass(frozen=True)
class Diagnosis(Result):
    """
    Attributes:
        verdict: `no_failure`, `taught`, `seldom_met`, `forgotten` or `no_cause_found`.
        kind: The steps whose rewards taught the habit, or the levels that were seldom met or forgotten. It is a
            condition on the columns of `answer.table(by="sample")`. Several causes are joined by `or`.
        tested: The test, in words. The agent `failed` this share of it, and random actions `failed_at_random`.
        solved_means: What was taken for solving, if the task does not say.
        actions: The name of each action.
        failures: The kinds of level that it fails.
        symptom: In their place, a habit that the user named, and `account` where that came from.
        causes: For `taught`, each rule of the rewards, with its evidence.
        lack: For `seldom_met` and `forgotten`, how often training met those levels.
        rules: How many rules of the rewards were weighed. None if the history does not describe the steps.
        refuted: The verdict that a trial did not support, if it did not. Its evidence is kept.
    """

    COMMAND = "diagnose"

    verdict: str
    kind: str | None
    tested: str
    failed: float
    failed_at_random: float
    solved_means: str | None = None
    actions: tuple[str, ...] = ()
    failures: tuple[Failure, ...] = ()
    symptom: Symptom | None = None
    account: Account | None = None
    timing: Timing | None = None
    causes: tuple[Cause, ...] = ()
    lack: Lack | None = None
    rules: int | None = None
    remedy: Remedy | None = None
    trial: Trial | None = None
    refuted: str | None = None

    @property
    def worst(self) -> Failure:
        """The kind of level on which `timing` tried the earlier agents."""
        return worst_of(self.failures)

    def after(self, trial: Trial) -> "Diagnosis":
        """With a trial of its remedy. A cause whose remedy fails is no longer the verdict."""
        if trial.supported or self.verdict == "no_cause_found":
            return replace(self, trial=trial)
        return replace(self, trial=trial, verdict="no_cause_found", kind=None, refuted=self.verdict)

    def summary(self) -> Parts:
        yield from wording.lines(self)

    def sections(self) -> dict[str, list[str]]:
        """The sentences of the summary, under their labels: Verdict, What, When, Evidence, Try and Trial."""
        return wording.sections(self)

    def table(self) -> pd.DataFrame:
        """A row for each kind of level that is failed."""
        return pd.DataFrame(map(vars, self.failures), columns=list(Failure.__annotations__))

    def figures(self) -> Figures:
        return {"diagnosis": lambda: viz.plot_diagnosis(self)}
