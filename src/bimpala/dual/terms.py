"""The terms of a reward, where an environment reports them.

They are the entries of a step's `info` whose keys begin with `reward_`, or those of a dict under `reward_terms`.
A step that lacks one has 0 of it. They count as terms only if they add up to the reward at every step.
"""

import re

import numpy as np
import pandas as pd

from bimpala.errors import InputError

_TERM = re.compile(r"next_reward_(?:terms_)?(.+)")


def reward_terms(steps: pd.DataFrame) -> pd.DataFrame:
    """A column for each term of the reward. It has none if `info` has none, and refuses those that do not add up.

    Args:
        steps: A table by sample, with its facts.
    """
    numbers = steps.select_dtypes("number")
    terms = pd.DataFrame({term[1]: numbers[name] for name in numbers if (term := _TERM.fullmatch(str(name)))}).fillna(0)
    if terms.columns.empty:
        return terms
    rounding = 1e-5 * terms.abs().sum(axis=1) + 1e-9
    if len(wrong := np.flatnonzero(~((terms.sum(axis=1) - steps["reward"]).abs() <= rounding))):
        first = wrong[0]
        raise InputError(
            f"the reward's terms in `info` ({', '.join(terms)}) do not add up to the reward in {len(wrong):,} steps: "
            f"in the first they give {terms.iloc[first].sum():g}, and the reward is {steps['reward'].iloc[first]:g}"
        )
    return terms


def term_credits(steps: pd.DataFrame) -> dict[str, pd.Series]:
    """The columns `credit_<term>`. There are none unless the terms add up."""
    try:
        terms = reward_terms(steps)
    except InputError:
        return {}
    return {f"credit_{name}": terms[name] * steps["credit_per_reward"] for name in terms if name != "per_reward"}
