"""A retraining in words and tables. Nothing is called higher or lower unless several seeds show it."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bimpala.analyses.answers import Attributed
from bimpala.display import Table, estimate
from bimpala.display.words import counted, listed
from bimpala.envs import Environment
from bimpala.report.retraining.choice import Choice
from bimpala.report.retraining.contrast import Contrast
from bimpala.report.retraining.runs import CHOICE, INCIDENTAL, SEED, START, Group, Trained, changed
from bimpala.report.retraining.study import Measure, Retraining, Study

_LISTED = 4  # levels of a setting, and settings in a sentence


@dataclass(frozen=True)
class Account:
    """All that the page says of one retraining.

    Attributes:
        done, outcome, sure, follows: What was done, what came of it, how sure that is, and what follows from it.
        chosen: Paragraphs on how its levels were chosen.
        incidental: On the settings that differ and are not in the `tables`.
        commands: By what it would add, each command that would make the result surer.
    """

    name: str
    done: str
    outcome: str
    sure: str
    follows: str
    chosen: list[str]
    tables: list[Table]
    incidental: str
    commands: dict[str, str]

    @property
    def finding(self) -> str:
        return f"{self.done} {self.outcome}"


def account(found: Retraining, env: Environment, answers: Sequence[Attributed]) -> Account:
    return Account(
        name=found.group.name,
        done=_done(found.group),
        outcome=" ".join(_outcome(found)),
        sure=" ".join(_sure(found)),
        follows=" ".join(_follows(found)),
        chosen=list(Choice(found.group.first).paragraphs(env, answers)) if found.chose_levels else [],
        tables=[_changes(found), _settings(found)],
        incidental=_incidental(found),
        commands=_commands(found),
    )


def all_runs(study: Study) -> Table:
    rows = [
        [run.name, _setting(run.settings.get(SEED)), _steps(run), *(_level(each, run) for each in study.measures)]
        for group in study.groups
        for run in group.members
    ]
    return Table("Each run", ["run", "seed", "steps", *(each.title for each in study.measures)], rows)


def only_seeds(study: Study) -> str:
    """The finding where no run was trained otherwise."""
    main = study.measures[0]
    means = sorted(main.of(run).mean for run in study.groups[0].members)
    return (
        f"These {len(means)} runs differ only in their seed, and {main.subject} goes from {_value(main, means[0])} to "
        f"{_value(main, means[-1])} among them."
    )


def _done(group: Group) -> str:
    run = group.first
    if not run.start:
        how = "Trained anew"
    elif not group.parents:
        how = "Trained further from another agent's weights"
    else:
        how = f"Trained further from the weights of {listed([each.name for each in dict.fromkeys(group.parents)])}"
    length = f"for {run.steps:,} steps"
    if run.unfinished:
        length = f"but stopped, unfinished, at step {run.steps:,} of {run.planned:,}"
    return f"{how}, {length}, {str(Choice(run)) or 'with levels drawn evenly'}: that is {group.name}."


def _outcome(found: Retraining) -> Iterator[str]:
    whose = f" for {_reference(found)}"
    for measure, contrast in found.contrasts.items():
        claim = measure.claim.replace("{}", _value(measure, contrast.after), 1)
        if whose:
            claim = claim.replace("It ", "The retrained agent ", 1)
        yield f"{claim}, against {_value(measure, contrast.before)}{whose}."
        whose = ""
    if len(found.group.members) > 1:
        yield f"Those are means over {len(found.group.members)} seeds."


def _reference(found: Retraining) -> str:
    runs = set(found.group.parents or found.own.members)
    if runs == {found.own.first}:
        return "the original"
    return "the agents that it began as" if found.group.parents else f"the original's {len(runs)} seeds"


def _sure(found: Retraining) -> Iterator[str]:
    main, contrast = next(iter(found.contrasts.items()))
    seeds = len(found.group.members)
    if found.group.first.unfinished:
        yield f"Not at all: this is an unfinished training, with {counted(seeds, 'seed')}."
        return
    if contrast.over_seeds:
        yield (
            f"{seeds} seeds stand behind this. Over those seeds and the test levels, {main.subject} is "
            f"{_verdict(contrast)}: {_change(main, contrast)}."
        )
        if not found.group.parents and len(found.own.members) == 1:
            yield "The original's own training has one seed, which is taken to vary as much as those."
        if len(set(found.group.parents)) == 1:
            yield "All began as one agent, so this says nothing of others that were trained like it."
    else:
        noise = "more than" if contrast.sign else "within"
        yield (
            f"Only one seed stands behind this. The gap in {main.subject}, {_change(main, contrast)}, is {noise} the "
            "noise of testing. That interval leaves out the luck of training, which can be far larger."
        )
    if found.own.first.unfinished:
        yield f"The original's own training stopped at step {found.own.first.steps:,} of {found.own.first.planned:,}."
    yield from _confounds(found, main)


def _confounds(found: Retraining, main: Measure) -> Iterator[str]:
    if not found.own.first.settings:
        yield "The original comes without its settings, so what else differs is not known."
    elif found.control:
        contrast = found.controlled[main]
        seeds = counted(len(found.control.members), "seed")
        yield (
            f"The control ({found.control.name}, {seeds}) was trained alike, but with the original's own choice of "
            f"levels, and has {_value(main, contrast.before)}: the choice makes a gap of {_change(main, contrast)}."
        )
    elif found.needs_control:
        yield f"More than the choice of levels differs: {_also(found)}. No run here is a control for that."
    elif found.chose_levels:
        yield "Nothing else that affects learning differs."
    choice = Choice(found.group.first)
    if choice.without or choice.favoured:
        yield "Whether as many random levels would do the same is not tested here."


def _also(found: Retraining) -> str:
    own, run = found.own.first, found.group.first
    keys = [key for key in changed(own.recipe, run.recipe) if not CHOICE.match(key)]
    causes = ["it has trained for longer"] if found.group.parents else []
    if not found.group.parents and run.start != own.start:
        causes.append("it began with other weights")
    if not found.group.parents and run.steps != own.steps:
        causes.append(f"it has trained for {run.steps:,} steps, not {own.steps:,}")
    keys = [key for key in keys if key != "total_steps"]
    if keys:
        causes.append(f"it has another {listed(keys)}" if len(keys) <= _LISTED else f"{len(keys)} settings differ")
    return listed(causes)


def _follows(found: Retraining) -> Iterator[str]:
    if found.group.first.unfinished:
        yield "Nothing follows yet, since the run is unfinished."
        return
    main, *others = found.contrasts
    isolated = found.chose_levels and bool(found.own.first.settings) and not found.needs_control
    contrast = found.contrasts[main]
    cause = "This choice of levels" if isolated else "This training"
    if found.control and found.controlled[main].sign == contrast.sign:
        contrast = found.controlled[main]
        cause = "This choice of levels"
    if not contrast.sign:
        yield f"No effect on {main.subject} is shown."
    elif contrast.over_seeds:
        yield f"{cause} {'raises' if contrast.sign > 0 else 'lowers'} {main.subject}."
    else:
        way = "raise" if contrast.sign > 0 else "lower"
        yield f"{cause} seems to {way} {main.subject}, but it takes more seeds to be sure."
    if found.control and contrast.sign and cause == "This training":
        yield "The control does not show that the choice of levels is the cause."
    if main.is_share and contrast.sign > 0 and round(contrast.after, 2) < 1:
        yield f"{1 - contrast.after:.0%} of those levels are still not solved."
    for measure in others:
        side = found.contrasts[measure]
        verdict = f"is {_verdict(side)}" if side.over_seeds or not side.sign else "differs in this one run"
        yield f"{_capital(measure.subject)} {verdict}: {_change(measure, side)}."


def _verdict(contrast: Contrast) -> str:
    return {1: "higher", -1: "lower", 0: "not clearly different"}[contrast.sign]


def _changes(found: Retraining) -> Table:
    columns = ["", _reference(found), "retrained", "change"]
    rows = [
        [measure.title, _value(measure, each.before), _value(measure, each.after), _change(measure, each)]
        for measure, each in found.contrasts.items()
    ]
    if found.control:
        columns += ["control", "retrained − control"]
        for row, (measure, each) in zip(rows, found.controlled.items(), strict=True):
            row += [_value(measure, each.before), _change(measure, each)]
    over = "seeds and test levels" if len(found.group.members) > 1 else "test levels only"
    return Table(f"What changed, with 95% intervals over {over}", columns, rows)


def _differing(found: Retraining) -> list[str]:
    runs = [*found.own.members, *found.group.members]
    return list(dict.fromkeys(key for run in runs for key in changed(found.own.first.settings, run.settings)))


def _settings(found: Retraining) -> Table:
    sides = [found.own.members, found.group.members]
    keys = [key for key in _differing(found) if not INCIDENTAL.match(key)]
    if not found.own.first.settings:
        return Table("Its choice of levels", ["setting", "retrained"], _rows(filter(CHOICE.match, keys), sides[1:]))
    rows = _rows(keys, sides)
    if found.group.parents and START in keys:  # a config has the whole path, which means nothing to a page's readers
        rows[keys.index(START)][-1] = "; ".join(dict.fromkeys(parent.name for parent in found.group.parents))
    return Table("Every setting that differs and affects learning", ["", "the original", "retrained"], rows)


def _incidental(found: Retraining) -> str:
    matches = [INCIDENTAL.match(key) for key in _differing(found)] if found.own.first.settings else []
    names = list(dict.fromkeys(match[1] for match in matches if match))
    return f"These differ too, in what is logged or how the run is carried out: {listed(names)}." if names else ""


def _rows(keys: Iterable[str], sides: Sequence[Sequence[Trained]]) -> list[list[str]]:
    def cell(key: str, runs: Sequence[Trained]) -> str:
        return "; ".join(dict.fromkeys(_setting(run.settings.get(key)) for run in runs))

    return [[key, *(cell(key, runs) for runs in sides)] for key in keys]


def _commands(found: Retraining) -> dict[str, str]:
    run = found.group.first
    assert run.run is not None
    if run.unfinished:
        return {"To finish it": shlex.join(["bimpala", "fit", "--resume", run.name, *_unstopped(run)])}
    again = ["bimpala", "fit", "--config", str(run.run.config_file)]
    commands = {}
    if len(found.group.members) == 1:
        seed = int(run.settings.get(SEED) or 0) + 1
        commands["For another seed"] = shlex.join(
            [*again, f"--{SEED}", str(seed), "--run_dir", f"{run.name}-seed{seed}"]
        )
    if found.needs_control and not found.control and (options := _control_options(found)):
        commands["For a control"] = shlex.join(["bimpala", "fit", *options, "--run_dir", f"{run.name}-control"])
    return commands


def _control_options(found: Retraining) -> list[str]:
    """The agent's own settings, with all the retraining's changes but its choice of levels; if options can say that."""
    run = found.group.first
    base = (found.group.parents or found.own.members)[0]
    keys = [SEED, *(key for key in changed(base.recipe, run.recipe) if not CHOICE.match(key))]
    plain = all(isinstance(run.settings.get(key), int | float | str) and "class_path" not in key for key in keys)
    if not (plain and base.run and base.settings) or not (found.group.parents or run.start == base.start):
        return []
    source = ["--from", base.name] if found.group.parents else ["--config", str(base.run.config_file)]
    return [*source, *(word for key in keys for word in (f"--{key}", str(run.settings[key])))]


def _unstopped(run: Trained) -> list[str]:
    """The options that lift whatever limit stopped a run early."""
    limits = [key for key in ("trainer.max_epochs", "trainer.max_time") if run.settings.get(key) is not None]
    return [word for key in limits for word in (f"--{key}", "null")]


def _setting(value: object) -> str:
    if isinstance(value, list) and len(value) > _LISTED:
        return f"{', '.join(map(str, value[:_LISTED]))} and {len(value) - _LISTED:,} more"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "not set" if value is None else str(value)


def _steps(run: Trained) -> str:
    steps = f"{run.steps:,} of {run.planned:,}" if run.unfinished else f"{run.steps:,}"
    return f"{steps} more" if run.start else steps


def _level(measure: Measure, run: Trained) -> str:
    return estimate(measure.of(run), ".0%" if measure.is_share else ".2f")


def _value(measure: Measure, mean: float) -> str:
    return format(mean, ".0%" if measure.is_share else ".2f")


def _change(measure: Measure, contrast: Contrast) -> str:
    change = contrast.change
    if measure.is_share:
        return f"{100 * change.mean:+.1f} points [{100 * change.low:+.1f}, {100 * change.high:+.1f}]"
    return estimate(change, "+.2f")


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
