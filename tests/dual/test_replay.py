import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from training import DEFAULT_SHAPE, ROUNDING, imbalance

import bimpala
from bimpala import InputError, eigen
from bimpala.dual import attribute, decision, eigenvalue, verify
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.history import Replayed
from bimpala.dual.replay.learner import Learner
from bimpala.dual.retraining import without
from bimpala.storage.tensors import read_tensors, write_tensors


@pytest.fixture(scope="module")
def agent(small_run):
    return bimpala.load(small_run)


def scores(answer):
    return {sample.id: sample.score for sample in answer.supporting + answer.opposing}


def everything(run, questions, **options):
    return attribute(run, questions, top=512, frames=False, **options)


@pytest.mark.parametrize(
    "options",
    [
        [DEFAULT_SHAPE],
        [
            "--data.overlap=true",
            "--trainer.accumulate_grad_batches=3",
            "--optimizer=AdamW",
            "--optimizer.weight_decay=5",
        ],
        ["--optimizer=SGD", "--optimizer.lr=0.05", "--optimizer.momentum=0.9", "--model.network.gate=silu"],
    ],
    ids=["adam", "overlapped adamw", "momentum"],
)
def test_replayed_scores_equal_recorded_ones_and_the_whole_network_closes(train, frames, options):
    run = train("--tape.every=3", "--model.anneal=true", *options)
    questions = [decision(bimpala.load(run), frames[:2], site=site) for site in ("logits", "value", "fc", "network")]
    replayed = everything(run, questions, replay=True)
    for a, b in zip(everything(run, questions[:3]), replayed[:6], strict=True):
        assert scores(b) == pytest.approx(scores(a), abs=1e-5 * a.supporting[0].score)
        assert (b.output, b.base, b.drift) == pytest.approx((a.output, a.base, 0))
    assert imbalance(*replayed[6:]) < 1e-4  # Simpson's rule is not exact across the kinks of a max pool


def test_the_output_and_the_base_are_those_of_the_last_and_the_first_agent(small_run, agent, frames):
    question = decision(agent, frames[:3], site="network", action="left", versus="up")
    answers, first = everything(small_run, question, replay=True), bimpala.load(small_run, step=0)
    for name, logits in (("output", agent(frames[:3])[0]), ("base", first(frames[:3])[0])):
        expected = (logits[:, :3].mean(1) - logits[:, 5]).tolist()
        assert [getattr(answer, name) for answer in answers] == pytest.approx(expected, abs=1e-6)
    alone = everything(small_run, decision(agent, frames[1], site="network", action="left", versus="up"), replay=True)
    assert scores(alone[0]) == pytest.approx(scores(answers[1]), abs=1e-4 * alone[0].supporting[0].score)
    assert len(answers[0].totals["layer"]) == 10 and answers[0].totals["layer"]["value"] == 0


def test_unrecorded_layers_and_eigenvalues_close(train, frames):
    run = train(DEFAULT_SHAPE, "--model.network.bias=true", "--recorder=null", "--tape.every=3")
    agent, first = bimpala.load(run), bimpala.load(run, step=0)
    directions = [("fc", "left"), ("fc", "value"), ("stage1.block0.gate", torch.randn(4))]
    questions = [eigenvalue(agent, site, direction, index=[0, 1]) for site, direction in directions]
    questions += [decision(agent, frames[:1], site=site) for site in ("stem", "stage0.block1.gate")]
    answers = attribute(run, questions, replay=True, top=1)
    assert imbalance(*answers) < ROUNDING
    for (site, direction), answer in zip(directions, answers[1::2], strict=False):
        spectrum = eigen.decompose(agent, site, direction)
        f = torch.cat([spectrum.filters[1].flatten(), spectrum.offsets[1:2]])
        assert answer.output == pytest.approx(float(spectrum.values[1]))
        assert answer.base == pytest.approx(float(f @ eigen.quadratic_form(first, site, direction) @ f))
    top = answers[-1].supporting[0]
    assert top.where.shape == (16, 16) and top.where.sum() == pytest.approx(top.score, abs=1e-5 * abs(top.where).sum())


def test_scores_are_dated_as_the_eigenvalue_formed(train):
    """Without momentum a sample acts only in its own step, so the running sum must pass through each snapshot."""
    run = train("--optimizer.betas=[0,0.9]", "--optimizer.lr=0.01", "--tape.every=1")
    (answer,) = attribute(run, eigenvalue(bimpala.load(run), "fc", "up"), replay=True, frames=False)
    timeline = answer.timeline
    running = np.interp(timeline.measured_at, timeline.edges, answer.base + np.r_[0, timeline.score.cumsum()])
    assert timeline.measured_at.tolist() == [0, 64, 128, 192, 256]
    np.testing.assert_allclose(running, timeline.measured, atol=1e-4 * abs(answer.output))


def test_totals_are_sums_of_the_samples(small_run, agent, frames):
    answer = everything(small_run, decision(agent, frames[:2]))[1]
    about = Experience(bimpala.Run(small_run)).describe(np.array([sample.id for sample in answer.attended]))
    about["advantage"] = np.where(about["advantage"] > 0, "positive", "negative")
    for key in ("level", "episode", "action", "advantage"):
        expected = Counter(zero=0) if key == "advantage" else Counter()
        for name, sample in zip(about[key].tolist(), answer.attended, strict=True):
            expected[name] += sample.score
        assert answer.totals[key] == pytest.approx(dict(expected))
    assert answer.shown == pytest.approx(1) and answer.timeline.score.sum() == pytest.approx(answer.attributed)
    few = attribute(small_run, decision(agent, frames[1]), top=2)[0]
    levels = list(answer.totals["level"])
    assert list(few.totals["level"]) == levels[:2] + levels[-2:]
    assert [s.id for s in few.supporting] == [s.id for s in answer.supporting[:2]]


def test_a_range_of_steps_closes_on_its_own_and_ranges_share_the_weight_change(small_run, agent, frames):
    question = decision(agent, frames[:1], site="stage2.block0.gate")
    early, late = (everything(small_run, question, replay=True, steps=steps)[0] for steps in ((0, 100), (200, 512)))
    assert [(a.coverage.first, a.coverage.last, a.samples) for a in (early, late)] == [(0, 192, 192), (192, 512, 320)]
    assert imbalance(early, late) < ROUNDING
    assert early.coverage.share + late.coverage.share == pytest.approx(1)


def test_an_earlier_agent_has_the_history_that_led_to_it(small_run, frames):
    question = decision(bimpala.load(small_run, step=128), frames[:1])
    for replay in (False, True):
        (answer,) = everything(small_run, question, replay=replay)
        assert (answer.samples, answer.coverage.total) == (128, 128) and imbalance(answer) < ROUNDING


@pytest.mark.parametrize("site", ["network", "logits"])
def test_an_interrupted_replay_continues_with_the_segments_that_are_left(
    small_run, agent, frames, tmp_path, monkeypatch, site
):
    run = shutil.copytree(small_run, tmp_path / "run", ignore=shutil.ignore_patterns("analyses"))
    question = decision(agent, frames[:2], site=site, action="up")
    unbroken, backward, visited = everything(run, question, replay=True), Replayed.backward, []

    def interrupted(self, segment):
        visited.append(segment)
        yield from backward(self, segment)
        if visited == [2, 1]:
            raise KeyboardInterrupt

    monkeypatch.setattr(Replayed, "backward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        everything(run, question, replay=True)
    for a, b in zip(unbroken, everything(run, question, replay=True), strict=True):
        assert (scores(a), a.totals, a.base) == (scores(b), b.totals, b.base)
    assert visited == [2, 1, 1, 0] and not list(run.glob("analyses/*"))


@pytest.mark.parametrize(("error", "refused"), [(0.01, False), (0.5, True)])
def test_drift_shows_in_the_residual_and_too_much_is_refused(
    small_run, agent, frames, tmp_path, monkeypatch, error, refused
):
    monkeypatch.setattr("bimpala.dual.replay.history.arithmetic", lambda *_: "another CPU")  # here, none is allowed
    run, question = shutil.copytree(small_run, tmp_path / "run"), decision(agent, frames[:1])
    piece = sorted(run.glob("history/tape/rank0/piece*"))[-1]
    tensors, header = read_tensors(piece, "piece", 4)
    tensors["plan"][:, 4] *= 1 + error  # the learning rate
    write_tensors(piece, tensors, header)
    if refused:
        with pytest.raises(InputError, match="steps 384 to 512 drifted"):
            attribute(run, question, replay=True)
    else:
        (answer,) = attribute(run, question, replay=True)
        assert answer.drift == pytest.approx(error, rel=0.5) and imbalance(answer) > ROUNDING


def test_a_tape_with_a_gap_or_of_other_weights_is_refused(small_run, agent, frames, tmp_path, maze):
    run = shutil.copytree(small_run, tmp_path / "run")
    with pytest.raises(InputError, match="belongs to other weights"):
        attribute(run, decision(maze, frames[:1]), replay=True)
    sorted(run.glob("history/tape/rank0/piece*"))[1].unlink()
    for replay in (False, True):
        with pytest.raises(InputError, match="missing the piece"):
            attribute(run, decision(agent, frames[:1]), replay=replay)


def test_a_hooked_agent_and_another_runs_tape_are_refused(small_run, agent, frames, tmp_path, train):
    with agent.hooks({"fc": lambda x: 2 * x}), pytest.raises(InputError, match="hooks"):
        decision(agent, frames[:1])
    shutil.copytree(small_run / "history" / "records", tmp_path / "history" / "records")
    shutil.copytree(
        train("--total_steps=512", "--seed_everything=2") / "history" / "tape", tmp_path / "history" / "tape"
    )
    with pytest.raises(InputError, match=r"tape .* belongs to other weights"):
        attribute(tmp_path, decision(agent, frames[:1]))


@pytest.mark.slow
def test_a_bfloat16_agent_compiles_to_one_graph_and_replays(train, frames, monkeypatch):
    quickly = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: quickly(function))
    run = train("--model.compile=true", "--trainer.precision=bf16-mixed", "--recorder.dtype=bfloat16")
    question = decision(bimpala.load(run), frames[:4])
    recorded, replayed = (everything(run, question, replay=replay) for replay in (False, True))
    assert imbalance(*recorded, *replayed) < ROUNDING and replayed[0].drift == 0


def test_records_caught_on_the_way_forward_equal_those_computed_on_the_way_back(small_run, agent, frames, monkeypatch):
    question, recompute, calls = decision(agent, frames[:1], site="fc"), Replayed._records, []
    monkeypatch.setattr(Replayed, "_records", lambda *arguments: calls.append(1) or recompute(*arguments))
    (caught,) = everything(small_run, question, replay=True)
    assert not calls
    monkeypatch.setattr("bimpala.dual.replay.history._KEPT_BYTES", 60_000)
    (mixed,) = everything(small_run, question, replay=True)
    assert 0 < len(calls) < 32
    assert scores(mixed) == pytest.approx(scores(caught), abs=1e-5 * caught.supporting[0].score)


def test_dropping_nothing_gives_the_run_back_and_dropping_everything_its_start(small_run, agent, frames):
    question = decision(agent, frames[:1], action=5)
    history = Replayed(Experience(bimpala.Run(small_run)), [question], None)
    kept, dropped = without(history, question, [[], range(512)])
    assert kept.item() == agent(frames[:1])[0][0, 5].item()
    assert dropped.item() == pytest.approx(bimpala.load(small_run, step=0)(frames[:1])[0][0, 5].item())


def test_a_retrained_agent_is_clipped_towards_its_own_policy_and_not_the_original(
    small_run, agent, frames, monkeypatch
):
    question, backward, gaps = decision(agent, frames[:1]), Learner.backward, []

    def watched(self, update, dropped):
        if update.plan.first == 0:
            batch = next(update.batches())
            log_probs = self.network(batch["frames"])[0].log_softmax(1)[range(32), batch["action"].long()]
            gaps.append((log_probs - batch["log_prob"]).abs().max().item())
        backward(self, update, dropped)

    monkeypatch.setattr(Learner, "backward", watched)
    kept, dropped = without(Replayed(Experience(bimpala.Run(small_run)), [question], None), question, [[], range(200)])
    assert len(gaps) == 16 and max(gaps) < 1e-5 and abs(kept - dropped) > 1e-3


def test_dropping_the_top_samples_lowers_the_logit_more_than_chance(small_run, agent, frames):
    likeliest = int(agent(frames[:1])[0].argmax())
    for check in verify(small_run, decision(agent, frames[:2], action=likeliest), share=0.02, trials=2):
        assert check.dropped == 10 and check.predicted < 0
        assert check.top < -2 * max(map(abs, check.random)) < 0


def test_an_attention_map_is_the_sample_table_by_action_and_time(small_run, agent, frames):
    question = decision(agent, frames[:1], site="fc")
    (answer,) = attribute(small_run, question, maps=True)
    found, table = answer.attention_map, answer.table("sample", facts=False)
    table["span"] = np.searchsorted(found.edges, table["sample"], side="right") - 1
    cells = table.groupby([np.array(answer.actions)[table["action"]], "span"])
    assert np.isfinite(found.attention).sum() == len(cells) and "stay" in found.actions
    for (action, span), rows in cells:
        cell = found.actions.index(action), span
        assert found.score[cell] == pytest.approx(rows["score"].sum(), abs=1e-9)
        assert found.attention[cell] == pytest.approx(rows["attention"].mean(), rel=1e-5)
    for sample in answer.supporting:
        assert sample.where.shape == (4, 4) and sample.where.sum() == pytest.approx(sample.score, rel=1e-3)

    question.keys = 3 * question.keys  # which scales raw attention, and no cosine
    scaled = attribute(small_run, question, maps=True, frames=False)[0].attention_map
    np.testing.assert_allclose([scaled.attention, scaled.cosine], [3 * found.attention, found.cosine], rtol=1e-4)
    assert 0.9 < np.nanmax(found.cosine) <= 1 + 1e-6


def test_on_another_machine_any_segment_that_drifts_far_is_refused(small_run, agent, frames, monkeypatch):
    step, taken, drifting = Learner.step, [], range(8)

    def rounding_otherwise(self, update):
        step(self, update)
        taken.append(update.plan.iteration)
        self.network.value.bias.data += 0.01 * (update.plan.iteration in drifting)

    monkeypatch.setattr(Learner, "step", rounding_otherwise)
    monkeypatch.setattr("bimpala.dual.replay.history.arithmetic", lambda *_: "another CPU")
    ask = partial(attribute, small_run, decision(agent, frames[0]), replay=True, frames=False)
    with pytest.raises(InputError, match="steps 384 to 512 drifted"):
        ask()
    assert set(taken) == {6, 7}
    drifting = range(3)
    with pytest.raises(InputError, match=r"steps 0 to 192 drifted.*round differently.*code of PPO's loss"):
        ask()


@pytest.mark.parametrize(("spare", "snapshots"), [(10**8, [0, 4]), (0, [0])])
def test_snapshots_come_every_16_optimiser_steps_while_there_is_room(train, spare, snapshots):
    run = train("--total_steps=384", f"--tape.spare_bytes={spare}")  # of four optimiser steps an iteration
    assert list(Experience(bimpala.Run(run)).snapshots) == snapshots
