"""Every command on the quickstart's agent, which has a crop, a stride, whitening, four moves and small mazes."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from training import ROUNDING, SMALL, events, imbalance, same_weights, starting_from

import bimpala
from bimpala import dual
from bimpala.envs import ProcGen, evaluate, random_policy
from bimpala.envs.maze import Maze
from bimpala.envs.policy_map import policy_map
from bimpala.nn import SITES
from bimpala.probes import Concept
from bimpala.probes.scenes import arrivals

pytestmark = pytest.mark.usefixtures("blank_figures")

ENV = ProcGen(backgrounds=False, four_moves=True, max_size=7, random_start=True)


@pytest.fixture
def run(cli, quickstart_run):
    return shutil.copytree(quickstart_run, Path("run"))


def test_it_ends_with_the_held_out_result_beside_randoms_and_a_command_that_works(cli):
    text = cli.text("fit", *SMALL, "--held_out.levels=20", "--held_out.max_steps=9", "--run_dir=my run")
    played = bimpala.analyses.evaluate("my run", levels=20).result
    assert played.max_steps == 9
    for name, solved in (("the agent", played.solved), ("random actions", played.random.solved)):
        assert f"{name} solved {solved:.1%}" in " ".join(text.split())
    assert events("my run").Scalars("charts/held_out_random_solved")[-1].value == pytest.approx(solved.mean)
    program, *words = shlex.split(text.splitlines()[-1])
    assert shutil.which(program)
    assert cli.text(*words[words.index("diagnose") :], "--levels=20").startswith("Verdict")


def test_an_agent_remembers_its_environment_and_is_evaluated_there(cli, run):
    for source in (run, run / "checkpoints/last.ckpt"):
        assert vars(ProcGen.of(bimpala.load(source))) == vars(ENV)
    result = cli.json("evaluate", run, "--levels=10", "--start_level=0", "--max_steps=20", "--greedy")
    alike = {"levels": 10, "start_level": 0, "max_steps": 20, "env": ENV}
    assert result["mean_steps"] == evaluate(bimpala.load(run), greedy=True, **alike).mean_steps.mean
    assert result["random"]["mean_steps"] == evaluate(random_policy(ENV), **alike).mean_steps.mean
    elsewhere = cli.json("evaluate", run, "--levels=1", "--max_steps=2", "--game=heist")
    assert elsewhere["environment"] == ProcGen("heist", backgrounds=False, four_moves=True).title


@pytest.mark.slow
def test_a_worker_and_a_resume_change_no_weight(train, quickstart_run):
    options = ["--total_steps=512", "--tape.every=3"]
    run = train(*options, "--trainer.max_epochs=3", "--data.workers=1", base=SMALL)
    assert same_weights(train(*options, "--resume", folder=run, base=SMALL), quickstart_run)


def test_another_game_or_network_takes_the_place_of_what_suits_only_these(train, tmp_path):
    agent = bimpala.load(train("--data.env.game=Heist", "--total_steps=64", base=SMALL))
    assert (agent.options["actions"], agent.options["crop"], agent.origin.game) == (15, 64, "heist")
    origin = bimpala.load(train("--data.env.four_moves=false", base=starting_from("maze", tmp_path, SMALL))).origin
    assert (origin.task.init_args["four_moves"], origin.task.init_args["max_size"]) == (False, 7)


def test_every_site_has_its_shape_and_every_layer_is_attributed(run):
    agent, frame = bimpala.load(run), ENV.make_level(1_000_003).frame
    cache = agent.run_with_cache(frame[None])[1]
    assert cache.keys() == set(SITES) and cache["stage0.pool"].equal(cache["stem"])
    assert [cache[site].shape[-1] for site in ("stem", "stage0", "stage1", "stage2")] == [7, 7, 4, 2]
    questions = [dual.decision(agent, frame, site=site) for site in ("stem", "stage1.block0.gate", "fc", "network")]
    *layers, network = dual.attribute(run, [dual.eigenvalue(agent, "fc", "left"), *questions], replay=True)
    assert imbalance(*layers) < ROUNDING and imbalance(network) < 1e-4 and network.drift == 0
    assert layers[1].supporting[0].where.shape == (7, 7)


def test_a_samples_frame_is_the_one_that_its_level_and_its_episodes_actions_lead_to(run):
    question = dual.decision(bimpala.load(run), ENV.make_level(1_000_003).frame)
    (answer,) = dual.attribute(run, question, top=20)
    table = answer.table("sample", facts=False)
    samples = answer.supporting + answer.opposing
    assert min(sample.step for sample in samples) == 0 < max(sample.step for sample in samples)
    for sample in samples:
        game = ENV.make_level(sample.level)
        episode = table[table["episode"] == table["episode"][sample.id]]
        for action in episode["action"][: sample.step]:
            game.step(action)
        assert np.array_equal(sample.frame, game.frame)


def test_actions_go_by_the_names_of_their_moves(cli, run):
    agent, maze = bimpala.load(run), Maze.of(ENV.make_level(1_000_003))
    logits = agent(ENV.make_level(1_000_003).frame[None])[0][0].detach()
    for row, move in enumerate(("left", "down", "up", "right")):
        question = dual.decision(agent, ENV.make_level(1_000_003).frame, action=move)
        assert question.value(question.weights).item() == pytest.approx(logits[row].item(), abs=1e-6)
    answer = cli.json("attribute", run, "--level=1000003", "--step=1", "--action=left", "--top=1")
    assert answer["actions"] == ["left", "down", "up", "right"]
    policy = policy_map(agent, maze)
    np.testing.assert_allclose(policy.moves[policy.cells.index(maze.mouse)], [*logits.softmax(0), 0], atol=1e-6)


def test_mazes_that_the_crop_hides_are_refused(run):
    agent = bimpala.load(run)
    with pytest.raises(bimpala.InputError, match="hides part of the maze"):
        policy_map(agent, Maze.from_level(1_000_001))
    with pytest.raises(bimpala.InputError, match="hides part of the maze"):
        evaluate(agent, env=ProcGen(four_moves=True, max_size=9))


def test_causal_tests_play_the_four_moves():
    maze = Maze.from_text("C\n.\nM")
    for row, arrives in ((2, True), (3, False)):
        always = lambda frames, row=row: (99 * torch.eye(4)[row].expand(len(frames), 4), torch.zeros(len(frames)))  # noqa: E731
        assert arrivals(always, [maze], [maze], 2, 0) == [arrives]


def test_probes_draw_the_agents_own_mazes(cli, run):
    pairs = Concept("distance").contrasts(ENV, pairs=20)
    assert max(len(first.floor) for first, _ in pairs) == 31  # the open cells of a 7×7 maze
    drawn = Concept("next_move").examples(ENV, pairs=150)
    assert len({frame.tobytes() for frame in drawn.frames[::2]}) == 150
    assert cli.json("probe", run, "--pairs=20", "--sites", "stem", "fc")["cell"] == [8, 10]
    assert "run from 4 to 10" in cli.refusal("probe", run, "--cell", 8, 14)


def test_the_other_analyses_run_and_go_into_the_report(cli, run):
    assert cli.json("decompose", run, "--action=left", "--levels=2", "--top=1")["residual"] < 1e-5
    assert cli.json("explain", run, "--pairs=20", "--levels=2", "--max_steps=3", "--remove=1")["residual"] < 1e-4
    ablated = cli.json("ablate", run, "--basis=actions", "--keep=99", "--levels=4", "--max_steps=9")
    assert ablated["rows"][0]["mean_steps"] == ablated["intact"]["mean_steps"]
    report = cli.json("report", run, "--level=1000003", "--max_steps=3")
    assert len(report["analyses"]) == 3 and report["training_frames"] and not report["skipped"]
    assert "up to 7×7" in Path("report.html").read_text()


def test_small_mazes_are_not_scored_on_the_scale_of_all_mazes(run):
    (group,) = bimpala.compare.compare_runs([run]).groups
    assert "up to 7×7" in group.game and group.normalised is None
