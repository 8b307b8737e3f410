import numpy as np
import pytest
import torch
from torch.testing import assert_close

import bimpala
from bimpala import Agent, InputError, eigen
from bimpala.nn import GatedLinear, Origin

LAYER = GatedLinear(2, 3)


def test_a_named_direction_reads_what_the_heads_give(maze, frames):
    (logits, value), cache = maze.double().run_with_cache(frames)
    logits = logits - maze.logits.bias
    expected = {
        ("left", False): logits[:, :3].mean(dim=1),
        (" Right", False): logits[:, 6:9].mean(dim=1),
        ("up", True): logits[:, 5] - logits.mean(dim=1),
        ("down", False): logits[:, 3],
        ("7", False): logits[:, 7],
        ("VALUE", False): value - maze.value.bias,
    }
    for (name, centred), reading in expected.items():
        direction = eigen.as_direction(maze, "fc", action=name, centred=centred)
        assert_close(cache["fc"] @ direction, reading)


def test_outside_the_maze_left_is_one_row(maze):
    maze.origin = Origin(bimpala.envs.ProcGen("heist").as_task())
    assert eigen.action_weights(maze, "left").tolist() == [0, 1] + [0] * 13


def test_with_other_actions_than_procgens_only_numbers_name_them():
    agent = Agent(channels=2, hidden=4, actions=4)
    assert eigen.action_weights(agent, 2, centred=True).tolist() == [-0.25, -0.25, 0.75, -0.25]
    with pytest.raises(InputError, match="choose from 0, 1, 2, 3"):
        eigen.action_weights(agent, "left")


def test_a_vector_added_to_every_row_changes_only_raw_directions(maze):
    before = [eigen.as_direction(maze, "fc", ["up", "left"], centred=centred) for centred in (False, True)]
    maze.logits.weight.data += 0.5
    assert_close(eigen.as_direction(maze, "fc", ["up", "left"]), before[0] + 0.5)
    assert_close(eigen.as_direction(maze, "fc", ["up", "left"], centred=True), before[1])


@pytest.mark.parametrize("number", [1, "1", np.int64(1)])
def test_a_bare_number_is_taken_only_where_it_can_mean_one_thing(maze, number):
    rows = maze.logits.weight.detach().double()
    with pytest.raises(InputError, match="`action=1` or `channel=1`"):
        eigen.decompose(maze, "fc", number)
    assert_close(eigen.as_direction(maze, "fc", action=number), rows[1])
    assert_close(eigen.as_direction(maze, "fc", number, centred=True), rows[1] - rows.mean(dim=0))
    assert eigen.as_direction(maze, "fc", channel=1).nonzero().tolist() == [[1]]
    assert eigen.as_direction(maze, "stage0.block0.gate", number).nonzero().tolist() == [[1]]
    with pytest.raises(InputError, match="give one of"):
        eigen.as_direction(maze, "fc", action=number, channel=1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("u.txt", " 1  -2.5 0.0005 "),
        ("u.txt", "[1, -2.5, 0.0005]\n"),
        ("u.txt", "\ufeff1\r\n-2.5\r\n5E-4\r\n\r\n"),
        ("u.tsv", "# a probe\n1\t-2.5\t.0005"),
        ("u.CSV", "1, -2.5, +5e-4\n"),
        ("u.csv", '"a","b","c"\r\n"1","-2.5","5e-4"'),
        ("u.csv", "weight\n1\n-2.5\n5e-4"),
        ("u.csv", "a;b;c\n1;-2.5;5e-4\n;;\n"),
        ("u.csv", ",0\n0,1\n1,-2.5\n2,0.0005\n"),  # pandas
        ("u.csv", '"","x"\n"1",1\n"2",-2.5\n"3",5e-04\n'),  # R
    ],
)
def test_a_text_file_is_read_as_people_save_it(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert eigen.as_direction(LAYER, "", tmp_path / name).tolist() == [1, -2.5, 5e-4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1,5;2,5;3", "decimal points"),
        (b"1,5 2,5", "decimal points"),
        (b"1,5\n2,5\n3,5", "one row or one column"),
        (b"unit,w\n0,1\n1,-2\n2,3", "row labels"),
        (b"1,,2,3", "''"),
        (b"1\nweight\n3", "'weight'"),
        (b"NA\n2\n3", "needs 3 numbers"),
        (b"1,2,nan", "not finite"),
        ("1,2,3".encode("utf-16"), "UTF-8"),
        (b"weight,1,2,3\n", "row labels"),
        (b"\n\n", "no numbers"),
        (b"", "size"),
    ],
)
def test_an_unclear_text_file_is_refused(content, message, tmp_path):
    (tmp_path / "u.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        eigen.as_direction(LAYER, "", tmp_path / "u.csv")


def test_npy_files_hold_numbers_and_never_code(tmp_path):
    path = tmp_path / "u.npy"
    np.save(path, np.array([[1], [2], [3]], ">i2"))
    assert eigen.as_direction(LAYER, "", path).tolist() == [1, 2, 3]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="cannot read"):
        eigen.as_direction(LAYER, "", path)
    for array in (np.array([1, 2, print], object), np.array([1, 2, 3j])):
        np.save(path, array)
        with pytest.raises(InputError, match="cannot read"):
            eigen.as_direction(LAYER, "", path)


@pytest.mark.parametrize(
    ("site", "direction", "centred", "message"),
    [
        ("stage0.block0.gate", "left", False, "read only fc"),
        ("fc", "lefft", False, "did you mean 'left'"),
        ("fc", "value", True, "only an action"),
        ("fc", torch.ones(256), True, "only an action"),
        ("stage0.block0.gate", -1, False, "between 0 and 31"),
        ("fc", torch.ones(32), False, "needs 256"),
    ],
)
def test_a_direction_that_means_nothing_is_refused(maze, site, direction, centred, message):
    with pytest.raises(InputError, match=message):
        eigen.as_direction(maze, site, direction, centred=centred)
