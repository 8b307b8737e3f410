"""How the names in saved results are shown to people."""

from collections.abc import Sequence

CLOSE = 0.05  # two scores or shares that differ by less are called alike
SCORES = {"f1": "F1", "accuracy": "accuracy", "auroc": "AUROC", "r2": "R²"}
CONTROL_NAMES = {"shuffled": "shuffled labels", "untrained": "an untrained network", "pixels": "the raw pixels"}
MEASURES = {
    ("removal", "reading"): "gap in the probe's output",
    ("removal", "arrows"): "distance from the intact policy",
    ("removal", "solved"): "share of levels solved",
    ("patching", "arrows"): "distance from the policy with the concept",
    ("steering", "reached"): "share of episodes that visit the cell",
}
VERDICTS = {
    "carries the reading": "carries the probe output",
    "does not carry the reading": "does not carry the probe output",
}


def term_name(sites: Sequence[str]) -> str:
    return "eigenvector" if list(sites) == ["fc"] else "eigenfilter"


def span(values: Sequence[float], spec: str) -> str:
    """
    >>> span([3.2, 1.0], ".0f"), span([1.1, 1.2], ".0f")
    ('1 to 3', '1')
    """
    return " to ".join(dict.fromkeys(format(end(values), spec) for end in (min, max)))


def intervention_name(intervention: str, target: str) -> str:
    """
    >>> intervention_name("removal", "top 8"), intervention_name("steering", "mean difference")
    ('Remove the top 8 eigenfilters', 'Steer with the mean difference')
    """
    if intervention == "removal":
        return f"Remove the {target} eigenfilters"
    the = "" if target.startswith("all of") else "the "
    return f"{'Patch' if intervention == 'patching' else 'Steer with'} {the}{target}"


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "level"), counted(2000, "level")
    ('1 level', '2,000 levels')
    """
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str]) -> str:
    """
    >>> listed(["a"]), listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
