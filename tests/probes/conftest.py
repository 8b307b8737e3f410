import pytest
import torch

from bimpala import Agent
from bimpala.envs import ProcGen
from bimpala.probes import Concept


@pytest.fixture
def small():
    torch.manual_seed(0)
    return Agent(channels=4, hidden=16)


@pytest.fixture(scope="session")
def cheese():
    return Concept("cheese_at", cell=(7, 7)).examples(ProcGen(), pairs=60)
