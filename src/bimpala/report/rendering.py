"""From a report's contents to its HTML."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from bimpala import __version__
from bimpala.compare import Comparison
from bimpala.display import Table, estimate
from bimpala.display.words import counted
from bimpala.nn.file import kind_of
from bimpala.nn.sites import Network
from bimpala.report import findings, games
from bimpala.report.contents import Contents
from bimpala.report.examination import Examination
from bimpala.report.retraining.account import Account, account, all_runs, only_seeds
from bimpala.report.retraining.study import Study
from bimpala.report.story import story
from bimpala.report.viewer import data_uri
from bimpala.storage.tensors import fingerprint
from bimpala.viz.comparison import is_shaded, plot_curves
from bimpala.viz.eigenfilters import plot_spectra
from bimpala.viz.mazes import plot_policy
from bimpala.viz.png import panels, png
from bimpala.viz.retraining import plot_before_and_after, plot_shares

_ASSETS = Path(__file__).parent / "assets"


def render(contents: Contents, viewer: dict[str, Any]) -> str:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )

    def caption(text: str, numbers: object) -> Markup:
        there = {"maze": bool(contents.policies), "pictures": contents.env.shape == (64, 64, 3)}
        return Markup(environment.from_string(text).render(numbers=numbers, **there))

    environment.filters |= {"png": data_uri, "drawn": png, "panels": panels, "counted": counted}
    environment.filters |= {"caption": caption, "prose": prose}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    agent = contents.agent
    study = contents.study
    accounts = [account(each, contents.env, contents.answers) for each in study.retrainings] if study else []
    lines = story(contents, accounts)
    return environment.get_template("report.html").render(
        contents=contents,
        origin=agent.origin,
        kind=_kind(agent),
        parameters=sum(weight.numel() for weight in agent.parameters()),
        weights=fingerprint(agent.state_dict()),
        version=__version__,
        game=games.describe(contents.env),
        story=lines,
        facts=games.explain_facts(contents.env, " ".join(line.answer for line in lines)),
        findings=_findings(contents, accounts),
        captions=yaml.safe_load((_ASSETS / "captions.yaml").read_bytes()),
        result=_result(contents.examination),
        accounts=accounts,
        all_runs=study and all_runs(study),
        shares=study and _shares(study),
        repaired=plot_before_and_after(contents.repaired) if contents.repaired else None,
        viewer=viewer,
        curves=contents.curves and _curves(contents.curves),
        shaded=contents.curves and is_shaded(contents.curves.groups),
        policies={level: plot_policy(policy) for level, policy in contents.policies.items()},
        spectra=plot_spectra(contents.spectra) if contents.spectra else None,
    )


def prose(text: object) -> Markup:
    """A message for a terminal, as HTML.

    >>> str(prose("pass `env`, not <b>`"))
    'pass <code>env</code>, not &lt;b&gt;`'
    """
    before, _, rest = str(text).partition("`")
    code, closed, after = rest.partition("`")
    return Markup("{}<code>{}</code>{}").format(before, code, prose(after)) if closed else escape(text)


def _kind(agent: Network) -> str:
    options = getattr(agent, "options", {}) if kind_of(agent) else {}
    return options.get("gate", type(agent).__name__)


def _findings(contents: Contents, accounts: Sequence[Account]) -> dict[str, str]:
    """By section, for those that do not open with a saved analysis's."""
    found = {
        "result": findings.result(contents.examination),
        "play": findings.play(contents.walk.episodes, contents.request.max_steps),
        "skipped": "These parts were found, but could not be shown.",
    }
    if contents.curves:
        found["curves"] = findings.learning(contents.curves)
    if contents.policies:
        found["policy"] = findings.policy(contents.policies.values())
    if contents.study:
        found["retraining"] = accounts[0].finding if accounts else only_seeds(contents.study)
    if contents.spectra:
        found["spectra"] = findings.spectra(contents.spectra)
    return found


def _result(examination: Examination) -> list[Table]:
    tables = []
    for test in examination.tests[::-1]:
        players = test.agent, test.random
        rows = [
            ["share solved", *(estimate(each.solved, ".0%") for each in players)],
            ["return", *(estimate(each.mean_return, ".1f") for each in players)],
            ["episode steps", *(estimate(each.mean_steps, ".1f") for each in players)],
        ]
        tables.append(Table(test.name, ["", "the agent", "random actions"], rows))
    return tables


def _curves(curves: Comparison) -> Figure:
    figure = plot_curves(curves)
    figure.axes[0].set_ylabel("")  # the page's header names the game
    return figure


def _shares(study: Study) -> Figure:
    names = ["the original", *(group.name for group in study.groups[1:])]
    return plot_shares(
        {
            measure.title: {
                name: [measure.of(run) for run in group.members]
                for name, group in zip(names, study.groups, strict=True)
            }
            for measure in study.measures
            if measure.is_share
        }
    )
