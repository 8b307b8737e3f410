import pytest
import torch
from lightning import seed_everything
from PIL import Image
from training import ROUNDING, events, imbalance

from bimpala.dual import attribute, layer_output
from bimpala.examples import Circles, Classifier


@pytest.mark.slow
def test_the_example_learns_and_draws_and_flipped_labels_are_found_from_a_point_among_them(cli):
    seed = 2  # docs/circles.md, which is run too, finds them with seed 1
    text = cli.text("fit", "--config=circles", "--run_dir=run", f"--seed_everything={seed}", "--data.flipped=40")
    accuracy = events("run").Scalars("accuracy")
    assert len(accuracy) == 50 and accuracy[-1].value > 0.9
    assert "circles.png" in text and Image.open("run/analyses/circles.png").width > 1000
    seed_everything(seed)
    model, data = Classifier(), Circles(flipped=40)
    model.load_state_dict(torch.load("run/checkpoints/last.ckpt")["state_dict"])
    (answer,) = attribute("run", layer_output(model, "out", torch.tensor([[1.0, 0.0]]), [-1, 1]))
    assert answer.output > 0 and imbalance(answer) < ROUNDING
    assert sum(sample.id in data.flipped for sample in answer.supporting) >= 8
