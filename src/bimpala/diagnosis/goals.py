"""What counts as solving an episode, in a task that does not say. It is read from how episodes end."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

_FEW = 0.02  # of the episodes
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Goal:
    """
    Attributes:
        rule: `prize`, a last reward above `threshold`; `finish`, any end before time runs out; `survive`, lasting until
            then; or `return`, a return above `threshold`.
    """

    rule: str
    threshold: float = 0.0

    @classmethod
    def infer(cls, steps: pd.DataFrame, random_steps: pd.DataFrame) -> "Goal":
        """From the agent's steps, and those of random actions, which show what an ordinary step pays."""
        both = pd.concat([steps, random_steps])
        last_rewards = both["reward"][both["ended"] & ~both["timed_out"]]
        ordinary = random_steps["reward"][~random_steps["ended"]]
        if len(last_rewards) < _FEW * both["ended"].sum() or ordinary.empty:
            return cls("return", float(random_steps.groupby("episode")["reward"].sum().mean()))
        usual = ordinary.median()
        prize = last_rewards.quantile(_NEARLY_ALL)
        if prize - usual > 2 * (ordinary.quantile(_NEARLY_ALL) - usual):
            # Lesser prizes count too. If nearly every end has one, noise is the likeliest cause of the others.
            threshold = float(usual + (prize - usual) / 4)
            return cls("finish") if (last_rewards > threshold).mean() >= _NEARLY_ALL else cls("prize", threshold)
        return cls("survive" if usual > 0 or last_rewards.median() < usual else "finish")

    def solved(self, steps: pd.DataFrame) -> np.ndarray:
        """Whether each step ends an episode that is solved."""
        match self.rule:
            case "prize":
                met = steps["reward"] > self.threshold
            case "finish":
                met = ~steps["timed_out"]
            case "survive":
                met = steps["timed_out"]
            case _:
                met = steps.groupby("episode")["reward"].transform("sum") > self.threshold
        return (met & steps["ended"]).to_numpy()

    @property
    def means(self) -> str:
        return {
            "prize": f"it ends with a reward above {self.threshold:.2g}",
            "finish": "it ends before time runs out",
            "survive": "it lasts until time runs out",
            "return": f"its return beats that of random actions, {self.threshold:.3g}",
        }[self.rule]
