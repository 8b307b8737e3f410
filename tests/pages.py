"""Reading a report without a browser."""

import html
import re
from pathlib import Path

from bimpala.envs import ProcGen
from bimpala.report.rendering import templates


def words_of(markup):
    text = re.sub(r"(?s)<(script|style).*?</\1>", "", str(markup))
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", text)).split())


def text_of(page):
    return words_of(Path(page).read_text())


def macros(template, env=None):
    """The macros of one of the report's templates, as functions."""
    return templates(env or ProcGen("maze")).get_template(template).module
