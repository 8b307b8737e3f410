"""The dual form: a prediction as a sum over the training samples that shaped the weights."""

from bimpala.dual.answers import Attribution, Sample
from bimpala.dual.asking import decision, eigenvalue, layer_output
from bimpala.dual.attribution import attribute
from bimpala.dual.questions import Question
from bimpala.dual.recorder import Recorder
from bimpala.dual.taping import Tape
from bimpala.dual.verification import Verification, verify

__all__ = [
    "Attribution",
    "Question",
    "Recorder",
    "Sample",
    "Tape",
    "Verification",
    "attribute",
    "decision",
    "eigenvalue",
    "layer_output",
    "verify",
]
