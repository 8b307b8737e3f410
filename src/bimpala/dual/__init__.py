"""The dual form: a prediction as a sum over the training samples that shaped the weights."""

from bimpala.dual.attribution import attribute
from bimpala.dual.core.questions import Question
from bimpala.dual.kinds import Kinds, find_kinds
from bimpala.dual.queries import behaviour, decision, eigenvalue, layer_output
from bimpala.dual.recording.loop import record
from bimpala.dual.recording.recorder import Recorder
from bimpala.dual.replay.tape import Tape
from bimpala.dual.results import Attribution, Sample, Verification
from bimpala.dual.retraining import verify
from bimpala.dual.tables import average, write_table

__all__ = [
    "Attribution",
    "Kinds",
    "Question",
    "Recorder",
    "Sample",
    "Tape",
    "Verification",
    "attribute",
    "average",
    "behaviour",
    "decision",
    "eigenvalue",
    "find_kinds",
    "layer_output",
    "record",
    "verify",
    "write_table",
]
