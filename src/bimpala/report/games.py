"""What a Gymnasium environment's own docstring says of it and of its actions."""

import re
from dataclasses import dataclass

from bimpala.envs import Environment, Gymnasium

_ACTION_LINE = re.compile(r"^[\s|*-]*(\d+)\s*[:|]\s*([^|\n]*[^|\s])", re.MULTILINE)
_MARKUP = re.compile(r"\]\([^)]*\)|[\[`*]")


@dataclass(frozen=True)
class Manual:
    """The first paragraph of the description, and the meaning of each action. Either may be empty."""

    about: str
    actions: list[str]


def manual_of(env: Environment) -> Manual | None:
    """None for an environment that is not Gymnasium's."""
    if not isinstance(env, Gymnasium):
        return None
    with env.raw() as raw:
        text = type(raw.unwrapped).__doc__ or ""
    about = _MARKUP.sub("", " ".join(_part(text, "Description").strip().split("\n\n")[0].split()))
    meanings = _ACTION_LINE.findall(_part(text, "Action Space"))
    if [int(number) for number, _ in meanings] != list(range(env.actions)):  # a wrapper may have changed them
        return Manual(about, [])
    return Manual(about, [_MARKUP.sub("", words) for _, words in meanings])


def _part(text: str, heading: str) -> str:
    """The text under a heading of the kind that Gymnasium's environments have in their docstrings."""
    found = re.search(rf"#+ {heading}\s*\n(.*?)(?=\n\s*#|\Z)", text, re.DOTALL)
    return found[1] if found else ""
