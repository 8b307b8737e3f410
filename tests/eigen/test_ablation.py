import json

import gymnasium
import pytest
import torch

import bimpala
from bimpala import InputError, eigen
from bimpala.envs import Gymnasium, ProcGen, evaluate
from bimpala.nn import MLP, Origin
from bimpala.viz.ablation import plot_ablation

PLAY = {"levels": 5, "start_level": 7, "max_steps": 12, "seed": 3}


def moves(evaluation):
    return [(episode.level, episode.actions.tolist()) for episode in evaluation.episodes]


def test_each_row_is_its_truncated_agent_on_the_same_levels(maze):
    study = eigen.ablate(maze, keep=[2, 1, 0, 1], **PLAY)
    assert study.keep == (0, 1, 2)
    assert [level for level, _ in moves(study.control[1])] == [7, 8, 9, 10, 11]
    assert moves(study.top[2]) == moves(study.intact) == moves(evaluate(maze, **PLAY)) != moves(study.top[0])
    assert moves(study.top[1]) == moves(evaluate(eigen.truncate(maze, 1), **PLAY)) != moves(study.control[1])
    for level, actions in moves(study.control[1]):  # each level has its own draw
        drawn = eigen.truncate(maze, 1, rank_by="random", seed=3 * 2**31 + level)
        assert moves(evaluate(drawn, **PLAY | {"levels": 1, "start_level": level})) == [(level, actions)]
    assert study.control[0] is study.top[0] and study.control[2] is study.top[2]
    for axis, measure in zip(plot_ablation(study).axes, ("solved", "mean_steps"), strict=True):
        drawn = {line.get_label(): list(line.get_ydata()) for line in axis.lines}
        assert drawn["k random"] == [getattr(row, measure).mean for row in study.control]
        assert drawn["top k, by size"] == [getattr(row, measure).mean for row in study.top]


def test_an_agent_that_overflows_is_reported_and_the_study_goes_on(maze):
    gate = maze.stage0.block0.gate  # it now gives zero, as the difference of two huge squares
    with torch.no_grad():
        gate.left.weight.zero_(), gate.right.weight.zero_(), maze.stem.weight[0].zero_(), maze.stem.bias[0].zero_()
        gate.left.weight[:, 0], gate.right.weight[:, 1] = 1e3, 1e3
    study = eigen.ablate(maze, keep=[0, 1], sites="stage0.block0.gate", control=False, **PLAY)
    assert study.top[1] is None and moves(study.top[0]) == moves(study.intact) and study.control == ()
    assert [text.get_text() for text in plot_ablation(study).axes[0].texts] == ["overflows"]
    loaded = eigen.Ablation.from_json(json.loads(json.dumps(study.to_json())))
    assert (loaded.top[1], loaded.control, str(loaded)) == (None, (), str(study))


def test_by_default_no_training_level_is_played():
    agent = bimpala.Agent(channels=2, hidden=32)
    agent.origin = Origin(ProcGen("maze", start_level=1_000_000, num_levels=50).as_task())
    study = eigen.ablate(agent, basis="actions", keep=[1], control=False, levels=3, max_steps=1)
    assert not {level for level, _ in moves(study.top[0])} & set(range(1_000_000, 1_000_050))


def test_where_nothing_counts_as_solved_a_study_speaks_of_the_return(monkeypatch):
    monkeypatch.setattr(Gymnasium, "solved_means", None)
    env = Gymnasium(gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: -reward))
    study = eigen.ablate(MLP(4, actions=2, hidden=4), keep=[1], levels=3, env=env)
    assert study.basis == "actions" and study.intact.solved is None
    assert "solved" not in str(study) and f"{-study.top[0].mean_steps.mean:.3f}" in str(study)
    axis = study.plot().axes[0]
    assert axis.get_ylabel() == "mean return" and axis.get_ylim()[0] < study.top[0].mean_return.mean < 0


@pytest.mark.parametrize("options", [{"keep": []}, {"keep": [1, -1]}, {"levels": 0}, {"basis": "pixels"}])
def test_a_bad_study_is_refused(maze, options):
    with pytest.raises(InputError):
        eigen.ablate(maze, **options)
