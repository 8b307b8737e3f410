"""The built-in behaviours, against what is known of them in closed form."""

import numpy as np
import pytest
import torch

from bimpala import InputError
from bimpala.envs import Environment, Game, ProcGen, play, random_policy
from bimpala.envs.behaviours import Corner, Return, ShortestPath, Visited

MAZES = ProcGen(backgrounds=False, four_moves=True, max_size=7, random_start=True)


class Doors(Game):
    """Action 1 passes a door, and action 0 ends the episode. The first door pays 1, and the second 2 + the level."""

    def __init__(self, level):
        self.level = level
        self.reset()

    def reset(self):
        self.frame = np.float32([0, self.level])

    def step(self, action):
        door = self.frame[0]
        self.frame = np.float32([action and not door, self.level])
        return action * (2.0 + self.level if door else 1.0), bool(door or not action), bool(door and action)

    get_state = set_state = None


class Corridor(Environment):
    actions, shape, dtype = 2, (2,), "float32"
    make = make_level = staticmethod(Doors)


def policy(odds):
    """With the log-odds of passing each door."""

    def act(frames):
        passing = odds[frames[:, 0].long()]
        return torch.stack([torch.zeros_like(passing), passing], dim=1), torch.zeros(len(frames))

    return act


def true_return(odds, levels):
    first, second = odds.sigmoid()
    return first * (1 + second * (2 + np.mean(levels)))


def gradient(behaviour, odds):
    odds = odds.clone().requires_grad_()
    return torch.autograd.grad(behaviour.measure(*policy(odds)(torch.from_numpy(behaviour.frames))).mean(), odds)[
        0
    ].tolist()


def test_return_has_the_value_and_the_gradient_of_the_true_return():
    odds, levels = torch.tensor([0.5, -0.3]), range(4)
    found = Return(Corridor(), policy(odds), levels=levels, episodes=500)
    assert found.estimate(policy(odds)) == pytest.approx(found.of(policy(odds)).mean)
    assert found.estimate(policy(odds)) == pytest.approx(float(true_return(odds, levels)), abs=0.12)
    expected = torch.func.grad(true_return)(odds, levels)
    assert gradient(found, odds) == pytest.approx(expected.tolist(), rel=0.1)

    # It is exact however far one door's odds move. When both do, it lacks the product of the two changes.
    one, both = odds + torch.tensor([0, 3]), odds + 3
    assert found.estimate(policy(one)) == pytest.approx(float(true_return(one, levels)), abs=0.2)
    lacking = 3.5 * (both.sigmoid() - odds.sigmoid()).prod()
    assert found.estimate(policy(both)) == pytest.approx(float(true_return(both, levels) - lacking), abs=0.2)


def test_a_few_of_the_frames_give_the_gradient_of_all():
    odds = torch.zeros(2)
    few, every = (Return(Corridor(), policy(odds), levels=range(300), frames=n) for n in (150, 1000))
    assert len(few.frames) == 150 < len(every.frames) / 3
    assert gradient(few, odds) == pytest.approx(gradient(every, odds), rel=0.25)


def test_a_return_that_never_varies_is_refused():
    with pytest.raises(InputError, match="no gradient here"):
        Return(Corridor(), policy(torch.full([2], -50.0)), levels=[0])


def test_shortest_path_is_asked_on_the_frames_of_a_perfect_episode():
    found = ShortestPath(MAZES, levels=[3, 11, 12])
    assert found.of(random_policy(MAZES)).mean == 0.25
    logits = torch.zeros(len(found.frames), 4, requires_grad=True)
    moves = torch.autograd.grad(found.measure(logits, None).sum(), logits)[0].argmax(dim=1).numpy()
    for level in (3, 11, 12):
        game, own = MAZES.make_level(level), found.levels == level
        assert own.sum() == MAZES.maze(level).distance()
        for frame, move in zip(found.frames[own], moves[own], strict=True):
            assert np.array_equal(game.frame, frame)
            solved = game.step(int(move))[2]
        assert solved


def test_corner_on_chosen_levels_takes_them_as_they_are():
    env = ProcGen(backgrounds=False, min_size=5, max_size=7, corner_share=0.5)
    in_corner = np.array(env.facts(range(12))["cheese_in_corner"])
    assert set(Corner(env, levels=range(12)).levels) <= set(np.flatnonzero(~in_corner))
    with pytest.raises(InputError, match="never parts"):
        Corner(env, levels=np.flatnonzero(in_corner))


def test_visited_frames_are_those_that_the_agent_saw():
    class Value(Visited):
        def measure(self, logits, value):
            return value

    agent, options = random_policy(MAZES), {"max_steps": 9, "seed": 4}
    seen = np.concatenate([episode.frames for episode in play(agent, [5, 6, 7], env=MAZES, **options)])
    assert np.array_equal(Value(MAZES, agent, levels=[5, 6, 7], **options).frames, seen)
    assert len(Value(MAZES, agent, levels=[5, 6, 7], frames=4, **options).frames) == 4
