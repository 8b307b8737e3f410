"""How the names in saved results are shown to people."""

from collections.abc import Sequence

CLOSE = 0.05  # two scores or shares that differ by less are called alike
SCORES = {"f1": "F1", "accuracy": "accuracy", "auroc": "AUROC", "r2": "R²"}
CONTROL_NAMES = {"shuffled": "shuffled labels", "untrained": "an untrained network", "pixels": "the raw pixels"}
MEASURES = {
    ("removal", "probe_output"): "gap in the probe's output",
    ("removal", "policy"): "distance from the intact policy",
    ("removal", "solved"): "share of levels solved",
    ("patching", "policy"): "distance from the policy with the concept",
    ("steering", "reached"): "share of episodes that visit the cell",
}


def term_name(sites: Sequence[str]) -> str:
    return "eigenvector" if list(sites) == ["fc"] else "eigenfilter"


def span(values: Sequence[float], spec: str) -> str:
    """
    >>> span([3.2, 1.0], ".0f"), span([1.1, 1.2], ".0f")
    ('1 to 3', '1')
    """
    return " to ".join(dict.fromkeys(format(end(values), spec) for end in (min, max)))


def concept_name(name: str | None, cell: Sequence[int] | None = None, label: str | None = None) -> str:
    """
    >>> concept_name("cheese_at", [8, 14]), concept_name("next_move", label="up"), concept_name(None)
    ('cheese_at (8, 14)', 'next_move = up', 'your labels')
    """
    words = name or "your labels"
    if cell:
        words += f" {tuple(cell)}"
    return f"{words} = {label}" if label else words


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
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Sequence[str]) -> str:
    """
    >>> listed(["a"]), listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
