import numpy as np
import pytest
import torch

import bimpala
from bimpala import dual
from bimpala.envs import ProcGen, play
from bimpala.nn import Origin
from bimpala.report.walkthrough import training_frames, walk_through


def walked(agent, levels, max_steps, most=None):
    episodes = play(agent, levels, max_steps=max_steps)
    return walk_through(agent, episodes, most or max_steps, ProcGen.of(agent))


def test_every_step_leads_to_its_own_frame_and_action(small_run):
    agent = bimpala.load(small_run)
    walk = walked(agent, [5, 6], 20, most=12)
    moves = ["left"] * 3 + ["down", "stay", "up"] + ["right"] * 3 + ["stay"] * 6
    assert len(walk.views) < sum(map(len, walk.steps))
    for episode, steps in zip(walk.episodes, walk.steps, strict=True):
        assert len(steps) <= 12 and {0, len(episode.actions) - 1} <= set(steps)
        for step, decision in steps.items():
            view, action = walk.decisions[decision]
            assert np.array_equal(walk.views[view].frame, episode.frames[step])
            assert action == moves[episode.actions[step]]

    answers = training_frames(bimpala.Run(small_run), agent, walk, replay=None, device=None, env=None)
    for i in (0, len(answers) // 2, -1):
        view, action = walk.decisions[i]
        (alone,) = dual.attribute(small_run, dual.decision(agent, walk.views[view].frame, action=action), top=3)
        assert [sample.id for sample in answers[i].supporting] == [sample.id for sample in alone.supporting]
        assert answers[i].attributed == pytest.approx(
            alone.attributed, abs=1e-5 * alone.cancellation * abs(alone.attributed)
        )


def test_each_decision_has_the_circuit_of_the_action_that_was_taken():
    agent = bimpala.Agent(channels=4, hidden=8, stride=4, bias=True)
    agent.origin = Origin(bimpala.envs.ProcGen("heist").as_task())
    torch.nn.init.normal_(agent.logits.bias)
    walk = walked(agent, [1], 3)
    (episode,) = walk.episodes
    for step, row, logits in zip(
        walk.steps[0].values(), episode.actions, agent(episode.frames)[0].tolist(), strict=True
    ):
        centred = logits[row] - np.mean(logits)
        assert sum(walk.circuits[step].inflow("output").values()) == pytest.approx(centred, abs=1e-5)


def test_a_network_without_a_circuit_is_still_played():
    agent = bimpala.Agent(channels=4, hidden=8, stride=4, gate="silu")
    agent.origin = Origin(bimpala.envs.ProcGen("maze").as_task())
    walk = walked(agent, [1], 2)
    assert walk.decisions and not walk.circuits and "silu gate" in walk.no_circuit
