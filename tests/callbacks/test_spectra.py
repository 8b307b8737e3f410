import math

import lightning
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bimpala import Agent, eigen
from bimpala.callbacks.spectra import SpectraLogger


class Learner(lightning.LightningModule):
    def __init__(self, gate="bilinear"):
        super().__init__()
        self.network, self.env_steps = Agent(gate=gate, channels=2, hidden=4), 0

    def training_step(self, frames):
        self.env_steps += 100
        return self.network(frames)[1].square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(module, folder, frames, callbacks, epochs=4):
    logger = TensorBoardLogger(folder)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, logger=logger, callbacks=callbacks, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(frames, batch_size=8))
    return EventAccumulator(logger.log_dir, {"histograms": 0}).Reload()


def test_spectra_reach_tensorboard_against_environment_steps(tmp_path, frames):
    module = Learner()
    events = fit(module, tmp_path, frames, [SpectraLogger(every=2)])
    assert len(events.Tags()["histograms"]) == 7 + 5
    form = eigen.quadratic_form(module.network, "fc", eigen.as_direction(module.network, "fc", "up", centred=True))
    values = torch.linalg.eigvalsh(form)
    shares = values.abs() / values.abs().sum()
    ranks, histogram = events.Scalars("effective_rank/fc/up"), events.Histograms("spectra/fc/up")[-1].histogram_value
    assert [event.step for event in ranks] == [100, 200, 400]
    assert ranks[-1].value == pytest.approx(math.exp(-torch.xlogy(shares, shares).sum()))
    assert (histogram.min, histogram.max, histogram.num) == pytest.approx((values[0].item(), values[-1].item(), 8))


def test_a_module_without_an_environment_is_logged_against_optimiser_steps(tmp_path, frames):
    module = Learner()
    del module.env_steps
    module.training_step = lambda frames: module.network(frames)[1].square().mean()
    events = fit(module, tmp_path, frames, [SpectraLogger(every=1)], epochs=2)
    assert [event.step for event in events.Scalars("effective_rank/fc/up")] == [1, 2]


def test_logging_changes_neither_training_nor_the_random_generator(tmp_path, frames):
    ends = []
    for callbacks in ([], [SpectraLogger(every=1)]):
        torch.manual_seed(0)
        fit(module := Learner(), tmp_path, frames, callbacks, epochs=2)
        ends.append((module.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def test_nothing_is_logged_without_bilinear_layers_or_finite_weights(tmp_path, frames):
    diverged = Learner()
    diverged.network.fc.left.weight.data[0] = math.nan
    for module in (Learner("relu"), diverged):
        assert fit(module, tmp_path, frames, [SpectraLogger()], epochs=1).Tags()["histograms"] == []
