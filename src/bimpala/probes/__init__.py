"""Linear probes for concepts, their reading as eigenfilters, and tests of whether the agent uses what they find."""

from bimpala.probes.causal import patch, patching, removal, steering
from bimpala.probes.concepts import Concept
from bimpala.probes.data import ProbeData
from bimpala.probes.examples import Examples
from bimpala.probes.explanation import Explanation, explain
from bimpala.probes.probe import Probe
from bimpala.probes.protocol import Decomposition, decompose_probe
from bimpala.probes.table import ProbeTable, fit_probe, probe_sites
from bimpala.probes.verdicts import Effect

__all__ = [
    "Concept",
    "Decomposition",
    "Effect",
    "Examples",
    "Explanation",
    "Probe",
    "ProbeData",
    "ProbeTable",
    "decompose_probe",
    "explain",
    "fit_probe",
    "patch",
    "patching",
    "probe_sites",
    "removal",
    "steering",
]
