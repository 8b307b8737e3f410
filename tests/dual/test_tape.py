import zlib
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from training import TINY, start

import bimpala
from bimpala import Agent, InputError
from bimpala.dual import Tape
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.updates import Updates
from bimpala.envs import GAMES, ProcGen
from bimpala.ppo import PPO, Rollouts


class Keep(Callback):
    def __init__(self):
        self.samples = defaultdict(dict)

    def on_train_batch_start(self, trainer, module, batch, index):
        for name, column in batch.items():
            self.samples[name] |= dict(zip(batch["id"].tolist(), column.numpy(), strict=True))


def taped(folder, env, steps=48, cut=9, throwing=0):
    keep, quiet = (
        Keep(),
        dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
    )
    trainer = Trainer(
        accelerator="cpu", default_root_dir=folder, max_epochs=-1, callbacks=[keep, Tape(every=2)], **quiet
    )
    data = Rollouts(env, num_envs=2, rollout_steps=8, minibatch_size=16, passes=1, max_episode_steps=cut)
    agent = Agent(channels=1, hidden=2)
    agent.logits.bias.data[9] = throwing
    trainer.fit(PPO(agent, total_steps=steps), datamodule=data)
    return Experience(bimpala.Run(folder)), keep.samples


@pytest.mark.parametrize("game", GAMES)
def test_every_frame_comes_back_bit_for_bit_from_its_level_and_from_a_snapshot(tmp_path, game):
    experience, trained_on = taped(tmp_path, ProcGen(game, mode="hard" if len(game) % 2 else "easy"))
    for sample in range(2, 48, 3):
        assert np.array_equal(experience.frame(sample), trained_on["frames"][sample])
    for update in Updates(experience, torch.device("cpu")).between(2, 3):
        (batch,) = update.batches()
        assert np.array_equal(batch["frames"], [trained_on["frames"][sample] for sample in batch["id"].tolist()])


def test_frames_that_differ_name_the_procgen_that_made_the_run(tmp_path, monkeypatch):
    experience, _ = taped(tmp_path, ProcGen("coinrun"), steps=16)
    assert experience.settings.procgen in ("procgen 0.10.7", "procgen-mirror 0.10.7")
    experience.env = ProcGen("coinrun", backgrounds=False)
    with pytest.raises(InputError, match="the environment is not the run's"):
        experience.frame(3)
    monkeypatch.setattr("bimpala.envs.ProcGen.drawn_by", "procgen-other 1")
    with pytest.raises(InputError, match=f"made with {experience.settings.procgen}, and this is procgen-other 1"):
        experience.frame(3)


def test_dodgeball_needs_the_last_move_of_an_earlier_episode(tmp_path, monkeypatch):
    experience, trained_on = taped(tmp_path, ProcGen("dodgeball"), steps=320, cut=12, throwing=4.5)
    lasts = np.flatnonzero(experience.describe(np.arange(320))["episode_step"] == 11).tolist()
    assert all(np.array_equal(experience.frame(sample), trained_on["frames"][sample]) for sample in lasts)
    monkeypatch.setattr(Experience, "_last_move", lambda *_: 4)
    with pytest.raises(InputError, match="regenerated frame differs"):
        [experience.frame(sample) for sample in lasts]


def test_an_id_leads_to_its_action_advantage_and_place_in_an_episode(tmp_path):
    experience, trained_on = taped(tmp_path, ProcGen("heist"))
    about = experience.describe(np.arange(48))
    for name in ("action", "advantage"):
        assert about[name].tolist() == [trained_on[name][sample] for sample in range(48)]
    assert about["episode_step"][::2].tolist() == [t % 9 for t in range(24)]
    assert about["episode"][1::2].tolist() == [1 + 18 * (t // 9) for t in range(24)]
    assert len(set(zip(about["episode"], about["level"], strict=True))) == len(set(about["level"])) == 6


@pytest.mark.slow
def test_an_episode_is_followed_past_the_rollouts_of_another_rank(tmp_path):
    process = start(tmp_path, *TINY, "--trainer.devices=2", "--total_steps=384", "--data.max_episode_steps=20")
    err = process.communicate(timeout=600)[1]
    assert process.returncode == 0, err
    experience = Experience(bimpala.Run(tmp_path))
    about = experience.describe(np.arange(384))
    for rank, game in np.ndindex(2, 8):
        ids = np.arange(384).reshape(3, 2, 8, 8)[:, rank, :, game].flatten()
        assert about["episode"][ids].tolist() == ids[np.arange(24) - about["episode_step"][ids]].tolist()
    longest = np.flatnonzero(about["episode_step"] == 19)
    assert set(longest // 64 % 2) == {0, 1}
    for sample in longest.tolist():
        assert zlib.crc32(experience.frame(sample).tobytes()) == about["checksum"][sample] % 2**32
    experience.settings = replace(experience.settings, max_episode_steps=10)
    # so that rank 0's frames go wrong in its second iteration
    with pytest.raises(InputError, match="regenerated frame differs"):
        list(Updates(experience, torch.device("cpu")).between(0, 3))
