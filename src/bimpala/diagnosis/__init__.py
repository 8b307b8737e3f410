"""Diagnosis: what an agent does wrong, when it learnt that, from which experience, and a trial of the remedy.

`method.py` tells it top to bottom. docs/diagnosing.md gives the reason for each rule.
"""

from bimpala.diagnosis.result import Diagnosis

__all__ = ["Diagnosis"]
