"""The dual form: a prediction as a sum over the training samples that shaped the weights."""

from bimpala.dual.attribution import attribute
from bimpala.dual.core.questions import Question
from bimpala.dual.queries import decision, eigenvalue, layer_output
from bimpala.dual.recording.recorder import Recorder
from bimpala.dual.replay.tape import Tape
from bimpala.dual.results import Attribution, Sample
from bimpala.dual.retraining import Verification, verify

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
