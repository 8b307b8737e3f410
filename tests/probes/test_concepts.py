import numpy as np
import pytest

from bimpala import InputError
from bimpala.envs import ProcGen
from bimpala.envs.maze import Maze, render
from bimpala.probes import Concept, Examples


@pytest.mark.parametrize("mode", ["easy", "hard"])
def test_cheese_pairs_are_real_levels_that_differ_only_in_that_cell(mode):
    examples = Concept().examples(ProcGen(mode=mode), pairs=12)
    assert examples.labels.tolist() == [True, False] * 12 and len(set(examples.levels)) == 12
    for level, (present, absent) in zip(examples.levels[::2], examples.frames.reshape(12, 2, 64, 64, 3), strict=True):
        maze = Maze.from_level(level, mode=mode)
        changed = (present != absent).any(axis=2)
        assert 0 < changed.sum() == changed[maze.pixels((8, 14))].sum()
        np.testing.assert_array_equal(absent, render([maze.with_cheese(None)])[0])


def test_frames_have_the_look_that_was_asked_for():
    plain, pictured = (Concept("distance").examples(ProcGen(backgrounds=b), pairs=10).frames for b in (False, True))
    assert (plain.sum(axis=3) == 0).mean() > 0.05 > (pictured.sum(axis=3) == 0).mean()


def test_contrasts_put_the_concept_first_and_avoid_the_probes_levels(cheese):
    facts = [
        (Concept("mouse_at", cell=(7, 7)), None, lambda a, b: a.mouse == (7, 7) != b.mouse and a.cheese == b.cheese),
        (Concept("distance"), None, lambda a, b: len(a.path()) > len(b.path())),
        (Concept("Next_Move"), "up", lambda a, b: a.path()[1][1] > a.mouse[1] and b.path()[1][1] <= b.mouse[1]),
    ]
    for concept, label, holds in facts:
        pairs = concept.contrasts(ProcGen(), pairs=20, label=label)
        assert len({a.level for a, _ in pairs}) == 20
        assert all(holds(a, b) and a.floor == b.floor and a.level == b.level >= 10**6 for a, b in pairs)
    assert cheese.levels.max() < 10**6


def test_a_function_is_a_concept_and_none_leaves_a_level_out():
    def mouse_x(maze):
        return maze.mouse[0] if len(maze.floor) < 20 else None

    examples = Concept(mouse_x).examples(ProcGen(), pairs=15, seed=1)
    assert examples.source["concept"] == "mouse_x" and examples.split().task == "number"
    assert set(examples.labels) <= {5, 6, 7, 8, 9}
    assert all(len(Maze.from_level(level).floor) < 20 for level in examples.levels)


def test_a_split_shares_no_level_and_keeps_each_label_with_its_frame():
    random = np.random.default_rng(0)
    levels, numbers = random.integers(50, size=200), np.arange(200)
    frames = np.broadcast_to(numbers.astype(np.uint8)[:, None, None, None], (200, 64, 64, 3))
    for seed in range(3):
        split = Examples(frames, numbers, levels).split(seed=seed)
        parts = [set(levels[split.frames[part, 0, 0, 0]]) for part in (split.train, split.validation, split.test)]
        assert sum(map(len, parts)) == len(set.union(*parts)) == len(set(levels))
        assert len(parts[0]) == round(0.7 * len(set(levels)))
        assert split.targets[:, 0].tolist() == split.frames[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: Concept("chese_at"), "did you mean 'cheese_at'"),
        (lambda _: Concept("distance", cell=(1, 1)), "takes no cell"),
        (lambda _: Concept(cell=(20, 20)).examples(ProcGen()), "outside the easy world"),
        (lambda _: Concept(cell=(0, 0)).examples(ProcGen()), "none of 2,000 levels"),
        (lambda _: Concept().examples(ProcGen("heist")), "bring frames and labels"),
        (lambda _: Concept().examples(ProcGen(), pairs=10**9), "pairs must be between 10 and 10,000"),
        (lambda _: Concept("next_move").contrasts(ProcGen()), "needs a label"),
        (lambda e: Examples(e.frames / 255, e.labels, e.levels), "must be uint8"),
        (lambda e: Examples(e.frames, e.labels[1:], e.levels), "need as many labels"),
        (lambda e: Examples(e.frames, np.where(e.labels, np.nan, 1), e.levels), "finite"),
        (lambda e: Examples(e.frames, e.labels | True, e.levels), "every label is True"),
        (lambda e: Examples(e.frames, e.labels, e.levels % 3).split(), "10 levels or more, not 3"),
        (lambda e: Examples(e.frames, np.arange(120) == 0, e.levels).split(), "all have the same answer"),
    ],
)
def test_bad_concepts_and_examples_are_refused(cheese, make, message):
    with pytest.raises(InputError, match=message):
        make(cheese)


def test_an_examples_file_is_never_unpickled(cheese, tmp_path):
    np.savez(tmp_path / "a.npz", frames=cheese.frames, labels=cheese.labels.astype(object), levels=cheese.levels)
    with pytest.raises(InputError, match="allow_pickle=False"):
        Examples.load(tmp_path / "a.npz")


def test_the_pairs_that_test_a_probe_show_no_maze_that_it_was_fitted_on():
    concept = Concept("distance")
    env = ProcGen(backgrounds=False, max_size=3)
    examples = concept.examples(env, pairs=30)
    fitted_on = {frame.tobytes() for frame in examples.frames}

    def repeated(pairs):
        return sum(frame.tobytes() in fitted_on for pair in pairs for frame in render(pair))

    assert repeated(concept.contrasts(env, pairs=10)) > 0
    assert repeated(concept.contrasts(env, pairs=10, unlike=examples)) == 0
