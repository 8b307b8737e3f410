import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from bimpala import RunError
from bimpala.envs import ProcGen, play
from bimpala.envs.vector import VectorEnv


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


@pytest.mark.slow
def test_workers_give_the_same_steps_as_one_process_sleep_between_them_and_are_missed_if_they_die():
    actions = np.random.default_rng(0).integers(15, size=(30, 5))
    with closing(VectorEnv(ProcGen(), range(5), 7)) as alone, closing(VectorEnv(ProcGen(), range(5), 7, 2)) as spread:
        for t, row in enumerate(actions):
            if t == 10:
                spread.set_state(alone.get_state())
            alone.step(row), spread.step(row)
            assert np.array_equal(alone.frames, spread.frames) and np.array_equal(alone.table, spread.table)
        worker = spread.workers[0].process
        before = cpu_seconds(worker)
        time.sleep(0.3)
        assert cpu_seconds(worker) - before <= 0.03
        worker.kill()
        with pytest.raises(RunError, match=r"worker \d died \(exit code -9\)"):
            spread.step(actions[0])
    assert all(worker.process.returncode is not None for worker in spread.workers)


def test_a_cut_episode_still_gets_the_reward_of_its_last_action(maze):
    level = ProcGen().make(0).level
    actions = play(maze, [level], greedy=True)[0].actions
    envs = VectorEnv(ProcGen(), [0], max_episode_steps=len(actions))
    for action in actions:
        envs.step([action])
    assert (envs.table["reward"][0], envs.table["ended"][0], envs.table["episode_step"][0]) == (10, True, 0)

    ends = []
    for _ in range(2 * len(actions)):
        envs.step([4])
        ends.append(bool(envs.table["ended"][0]))
    assert ends == 2 * ([False] * (len(actions) - 1) + [True])


@pytest.mark.parametrize("cut_at_limit", [False, True])
def test_the_step_limit_keeps_the_last_frame_if_asked_to(cut_at_limit):
    env = ProcGen(backgrounds=False)
    envs = VectorEnv(env, [0, 1], max_episode_steps=1, cut_at_limit=cut_at_limit)
    envs.step([7, 7])
    assert envs.table["ended"].all() and envs.table["cut"].tolist() == [cut_at_limit, cut_at_limit]
    for seed in (0, 1):
        game = env.make(seed)
        game.step(7)
        assert np.array_equal(envs.last_frames[seed], game.frame) == cut_at_limit
