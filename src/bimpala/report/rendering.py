"""From a report's contents to its HTML: what the templates in `assets/` can use."""

import math
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from bimpala import __version__, envs
from bimpala.compare import Comparison
from bimpala.display import estimate, number, words
from bimpala.envs.actions import action_groups
from bimpala.nn.file import kind_of
from bimpala.probes import verdicts
from bimpala.report.contents import Contents, early_and_late, right_moves
from bimpala.report.games import manual_of
from bimpala.report.viewer import data_uri
from bimpala.viz.comparison import is_shaded, plot_curves
from bimpala.viz.eigenfilters import plot_spectra
from bimpala.viz.mazes import plot_policy
from bimpala.viz.png import panels, png

_ASSETS = Path(__file__).parent / "assets"
_COMPARISON = r"""\w+ (?:[<>]=?|[=!]=) (?:'[^']*'|"[^"]*"|[-+]?\w+(?:[.+-]\w+)*)"""
_UNBROKEN = 32  # characters of code that fit on a phone's line
_CODE_OR_KIND = re.compile(rf"(`[^`]*`|(?<!\S)--[\w.]+)|({_COMPARISON}(?: (?:and|or) {_COMPARISON})*)")


def render(contents: Contents, viewer: dict[str, Any]) -> str:
    agent = contents.subject.agent
    options = getattr(agent, "options", {}) if kind_of(agent) else {}
    page = templates(contents.subject.env).get_template("report.html")
    return page.render(
        page=contents,
        viewer=viewer,
        network=options.get("gate", type(agent).__name__),
        parameters=sum(weight.numel() for weight in agent.parameters()),
        version=__version__,
    )


def templates(env: envs.Environment) -> Environment:
    """The templates of a page about this environment."""
    jinja = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    jinja.filters |= {"number": number, "estimate": estimate, "span": words.span, "counted": words.counted}
    jinja.filters |= {"prose": prose, "one_line": _one_line, "facts": _facts, "listed": words.listed}
    jinja.filters |= {"png": png, "data_uri": data_uri, "panels": panels}
    jinja.tests["finite"] = math.isfinite
    procgen = env.game if isinstance(env, envs.ProcGen) else None
    jinja.globals |= {"env": env, "procgen": procgen, "maze": procgen == "maze", "words": words, "verdicts": verdicts}
    jinja.globals |= {"manual_of": manual_of, "action_groups": action_groups}
    jinja.globals |= {"early_and_late": early_and_late, "right_moves": right_moves, "is_shaded": is_shaded}
    jinja.globals |= {"plot_curves": _plot_curves, "plot_policy": plot_policy, "plot_spectra": plot_spectra}
    return jinja


def prose(text: object) -> Markup:
    """A message for a terminal, as HTML. Its code, flags and conditions are set apart.

    >>> str(prose("pass `env`, not <b>, where size >= 5."))
    'pass <code>env</code>, not &lt;b&gt;, where <code class="kind">size &gt;= 5</code>.'
    """
    pieces = _CODE_OR_KIND.split(str(text))
    html = escape(pieces[0])
    for code, kind, after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        if kind:
            html += Markup('<code class="kind">{}</code>').format(kind)
        else:
            words = code.strip("`")
            is_short_flag = "--" in words and len(words) <= _UNBROKEN
            html += Markup('<code class="flag">{}</code>' if is_short_flag else "<code>{}</code>").format(words)
        html += after
    return html


def _one_line(text: str) -> Markup:
    return Markup(" ").join(escape(text).split())


def _facts(text: str) -> list[str]:
    """The facts that some HTML compares with something.

    >>> _facts("where size &gt;= 5 and distance == 2, or size == 3")
    ['size', 'distance']
    """
    return list(dict.fromkeys(re.findall(r"(\w+) [<>=!]=? ", Markup(text).striptags())))


def _plot_curves(curves: Comparison) -> Figure:
    figure = plot_curves(curves)
    figure.axes[0].set_ylabel("")  # the page's header names the game
    return figure
