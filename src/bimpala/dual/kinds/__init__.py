"""Kinds of level and of step: conditions on facts that pick out the rows where a signal lies."""

from bimpala.dual.kinds.finding import Facts, fact_names, find_kinds, with_facts
from bimpala.dual.kinds.found import Kinds, ScoredKind
from bimpala.dual.kinds.steps import Found, StepSearch, step_facts

__all__ = [
    "Facts",
    "Found",
    "Kinds",
    "ScoredKind",
    "StepSearch",
    "fact_names",
    "find_kinds",
    "step_facts",
    "with_facts",
]
