import numpy as np
import pytest
import torch
from training import SMALL, imbalance

import bimpala
from bimpala import Agent, InputError
from bimpala.dual import attribute, decision
from bimpala.envs import ProcGen

SYMMETRIC = {"symmetric": True, "readout": "mean", "actions": 4, "channels": 8, "hidden": 8, "grid": 15, "stride": 4}
# What each does to a map [..., row, column], and which move then does what each of left, down, up and right did.
TURNS = [(lambda x: x.flip(-1), [3, 1, 2, 0]), (lambda x: x.flip(-2), [0, 2, 1, 3]), (lambda x: x.mT, [2, 3, 0, 1])]


def assert_symmetric(agent, frames):
    logits, value = agent.double()(frames)
    assert logits.std(dim=1).max() > 1e-6
    for turn, moves in TURNS:
        with agent.hooks({"stem": turn}):
            turned_logits, turned_value = agent(frames)
        torch.testing.assert_close(turned_logits[:, moves], logits, atol=1e-10, rtol=0)
        torch.testing.assert_close(turned_value, value)


@pytest.mark.parametrize("options", [{"blocks": [3], "bias": True}, {"blocks": [1, 1], "gate": "gelu", "kernel": 5}])
def test_a_turned_maze_gets_the_turned_policy_before_and_after_training(options, frames):
    agent = Agent(**SYMMETRIC, **options, normalise=True)
    assert_symmetric(agent, frames)
    optimiser = torch.optim.Adam(agent.parameters(), 0.01)
    for _ in range(3):
        logits, value = agent(frames)
        optimiser.zero_grad()
        (logits.log_softmax(1)[:, 0] + value).sum().backward()
        optimiser.step()
    assert_symmetric(agent, frames)


def test_a_tied_gradient_is_the_mean_of_a_plain_agents_over_the_eight_images(frames):
    tied = Agent(**SYMMETRIC, blocks=[2]).double()
    plain = Agent(**SYMMETRIC | {"symmetric": False}, blocks=[2]).double()
    plain.logits.bias = None
    plain.load_state_dict(tied.state_dict())
    tied(frames)[0][:, 0].sum().backward()
    for chosen in np.ndindex(2, 2, 2):
        image, move = plain.run_with_cache(frames, "stem")[1]["stem"], 0
        for turn, moves in (each for each, on in zip(TURNS, chosen, strict=True) if on):
            image, move = turn(image), moves[move]
        with plain.hooks({"stem": lambda _, image=image: image}):
            (plain(frames)[0][:, move].sum() / 8).backward()
    for name in ("stage0.block0.gate.left.weight", "fc.right.weight", "logits.weight"):
        torch.testing.assert_close(tied.get_parameter(name).grad, plain.get_parameter(name).grad)


def test_a_symmetric_run_replays_exactly_and_its_scores_add_up(cli, frames):
    network = {"symmetric": True, "readout": "mean", "blocks": [1], "grid": 15, "stride": 4, "crop": 30, "bias": True}
    layers = ["logits", "fc", "stage0.block0.gate", "stem"]
    options = [f"--model.network.{name}={value}" for name, value in network.items()]
    cli.text("fit", *SMALL, *options, f"--recorder.layers={layers}", "--run_dir=run")
    assert_symmetric(bimpala.load("run"), frames)
    agent = bimpala.load("run")
    questions = [decision(agent, frames[:1], site=site) for site in [*layers, "network"]]
    recorded = attribute("run", questions[:-1], frames=False)
    replayed = attribute("run", questions, frames=False, replay=True)
    assert imbalance(*recorded, *replayed) < 1e-3  # four nearly equal logits cancel, which magnifies rounding
    assert not any(answer.unattributed or answer.drift for answer in recorded + replayed)


def test_a_grid_reads_the_middle_of_each_cell_and_the_same_cells_under_any_crop():
    env = ProcGen("maze", backgrounds=False, max_size=7, random_start=True)
    mazes = [env.maze(level) for level in range(20)]
    frames = np.stack([env.make_level(level).frame for level in range(20)])
    whole, small = (Agent(channels=1, grid=15, stride=4, crop=crop, blocks=[1], readout="max") for crop in (64, 30))
    whole.stem.weight.data = torch.tensor([-0.6, 0, 1]).view(1, 3, 1, 1).expand(1, 3, 4, 4)  # only the mouse is grey
    small.load_state_dict(whole.state_dict())
    seen, cropped = (agent.run_with_cache(frames, "stem")[1]["stem"][:, 0] for agent in (whole, small))
    torch.testing.assert_close(cropped, seen[:, 4:11, 4:11])
    for maze, cells in zip(mazes, seen, strict=True):
        assert maze.cell_at(*divmod(int(cells.argmax()), 15), side=15, geometry=whole.geometry) == maze.mouse


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"actions": 15}, "four_moves"),
        ({"readout": "flatten"}, "readout"),
        ({"hidden": 6}, "hidden"),
        ({"stride": 3}, "stride"),
        ({"stride": 4, "crop": 28}, "use 30"),
    ],
)
def test_what_cannot_be_symmetric_or_fit_the_grid_is_refused(wrong, cause):
    with pytest.raises(InputError, match=cause):
        Agent(**SYMMETRIC | wrong)


@pytest.mark.slow
def test_a_tied_agent_compiles_as_one_graph_with_the_same_gradients():
    agent = Agent(
        channels=4, hidden=8, blocks=[1], readout="mean", grid=15, crop=30, stride=2, symmetric=True, actions=4
    )
    frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)

    def gradients(network):
        logits, value = network(frames)
        return torch.autograd.grad((logits[:, 0] + value).sum(), list(agent.parameters()))

    torch.testing.assert_close(gradients(torch.compile(agent, backend="aot_eager", fullgraph=True)), gradients(agent))
