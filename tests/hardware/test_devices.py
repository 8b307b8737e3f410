import shutil
import threading

import pytest
import torch
from plugins import Colours, GatedColour
from training import ROUNDING, imbalance

import bimpala
from bimpala import dual
from bimpala.hardware.devices import background


def test_a_background_thread_moves_to_its_gpu_before_it_works(monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "device", device))
    for device, expected in (("cuda:3", torch.device("cuda:3")), ("cpu", None)):
        with background("test", torch.device(device)) as thread:
            assert thread.submit(getattr, current, "device", None).result() == expected


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")
def test_inductor_trains_on_the_bfloat16_inputs_that_are_stored(train, tmp_path, monkeypatch):
    # A cache that was filled under another ATEN_CPU_CAPABILITY crashes the process.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    options = ["--model.network=plugins.GatedColour", "--data.env=plugins.Colours", "--recorder.layers=[logits]"]
    run = train(*options, "--model.compile=true", "--trainer.precision=bf16-mixed", "--recorder.dtype=bfloat16")
    question = dual.decision(bimpala.load(run, into=GatedColour()), Colours().make_level(1).frame)
    recorded, replayed = (dual.attribute(run, question, replay=each, env=Colours())[0] for each in (False, True))
    assert imbalance(recorded, replayed) < ROUNDING and replayed.drift == 0
