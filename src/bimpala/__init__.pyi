from . import analyses as analyses
from . import callbacks as callbacks
from . import compare as compare
from . import diagnosis as diagnosis
from . import dual as dual
from . import eigen as eigen
from . import envs as envs
from . import nn as nn
from . import ppo as ppo
from . import probes as probes
from . import report as report
from . import viz as viz
from .errors import InputError as InputError
from .errors import RunError as RunError
from .nn import Agent as Agent
from .nn import save as save
from .nn import wrap as wrap
from .run import Run as Run
from .run import load as load
from .training import fit as fit
from .training import sweep as sweep

__version__: str
