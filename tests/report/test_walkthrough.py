import numpy as np
import pytest
import torch

import bimpala
from bimpala import dual
from bimpala.nn import Origin
from bimpala.report.walkthrough import training_frames, walk_through


def test_every_step_leads_to_its_own_frame_and_action(small_run):
    agent = bimpala.load(small_run)
    walk = walk_through(agent, [5, 6], 12, 0)
    moves = ["left"] * 3 + ["down", "stay", "up"] + ["right"] * 3 + ["stay"] * 6
    assert len(walk.views) < sum(map(len, walk.steps))
    for episode, steps in zip(walk.episodes, walk.steps, strict=True):
        views, actions = zip(*(walk.decisions[step] for step in steps), strict=True)
        assert np.array_equal(walk.views[list(views)], episode.frames)
        assert list(actions) == [moves[row] for row in episode.actions]

    answers = training_frames(small_run, agent, walk, replay=False, device=None)
    for i in (0, len(answers) // 2, -1):
        view, action = walk.decisions[i]
        (alone,) = dual.attribute(small_run, dual.decision(agent, walk.views[view], action=action), top=3)
        assert [sample.id for sample in answers[i].supporting] == [sample.id for sample in alone.supporting]
        assert answers[i].attributed == pytest.approx(
            alone.attributed, abs=1e-5 * alone.cancellation * abs(alone.attributed)
        )


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_the_eigenvectors_add_up_to_the_centred_logit(bias):
    agent = bimpala.Agent(channels=4, hidden=8, bias=bias).double()
    agent.origin = Origin("heist")
    torch.nn.init.normal_(agent.logits.bias)
    torch.nn.init.normal_(agent.logits.weight, std=30)
    walk = walk_through(agent, [1], 3, 0)
    (episode,) = walk.episodes
    for step, row, logits in zip(walk.steps[0], episode.actions, agent(episode.frames)[0].numpy(), strict=True):
        found = walk.carriers[step]
        assert found.bias + sum(found.contributions) + found.rest == pytest.approx(
            logits[row] - logits.mean(), abs=1e-10
        )
        assert sorted(found.contributions, key=abs, reverse=True) == found.contributions
        assert (found.maps.sum(dim=(1, 2)).tolist() == pytest.approx(found.contributions)) != bias
