"""Files of levels, as people save them."""

import pandas as pd
import pytest

from bimpala import InputError
from bimpala.envs import level_lists
from bimpala.envs.level_files import read_table
from bimpala.envs.level_lists import read_levels

TABLE = pd.DataFrame({"level": [27, 5], "score": [0.1, 0.2]}, index=[100, 101])


def read(folder, content):
    (folder / "levels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_levels(folder / "levels.csv", 10**9)


@pytest.mark.parametrize(
    "content",
    [
        *(TABLE.to_csv(sep=separator) for separator in ",;\t|"),
        *("27\r\n5\r\n".encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        "level;note\n27;Käse\n5;x\n".encode("cp1252"),
        "Levels to drop, by score\n\nscore, Level\n1, 27\n,\n2, 5\n",
        "level;score (mean, 5 seeds)\r27;1,5\r5;2\r",
        'note,level\n"one, and\nlevel",27\nx,"5"\n',
        "# from the study\n2.700000000000000000e+01\n5.0\n",
        "27, 5",
        "[27, 5]\n",
        "27 5",
    ],
)
def test_the_same_levels_are_read_however_they_are_saved(tmp_path, content):
    assert read(tmp_path, content) == [5, 27]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("level\n27\n1,043\n", "line 3"),
        ("level,note\n1,043,\n", "line 2 .* 3 cells"),
        ("level\n27,37,43\n", "line 2"),
        ("level;note\n27;a\n12.000;b\n", "line 3 .* more than one way"),
        ("12,500", "line 1 .* more than one way"),
        ("27, 1,043", "line 1 .* without separators"),
        ("27\n\n1.23457E+08\n", "line 3 .* rounded"),
        ("0\t27\n1\t5\n", "line 1 .* `level` column"),
        ('level\tnote\n1\t"stuck\n3\tok\n', "line 3 .* no row of a table"),
        ("level\n2.5\n", "line 2 .* no level"),
        ("score,level\n1,5\n2\n", "line 3 .* no level"),
        ("level,Level\n1,2\n", "several `level` columns"),
        ("level\n-3\n", "between 0 and"),
        (b"PK\x03\x04\x00\xff\x10", "line 1"),
    ],
)
def test_what_is_ambiguous_is_refused_by_its_line(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_a_table_may_have_its_levels_as_its_index_or_in_capitals(tmp_path):
    for table in (TABLE, TABLE.set_index("level"), TABLE.rename(columns=str.title)):
        table.to_parquet(tmp_path / "levels.parquet")
        assert read_levels(tmp_path / "levels.parquet", 99) == read_levels(table, 99) == [5, 27]
    with pytest.raises(InputError, match="one `level` column"):
        read_levels(TABLE[["score"]], 99)


def test_a_long_list_is_refused_before_its_end_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(level_lists, "MAX_LEVELS", 2)
    with pytest.raises(InputError, match="at most 2 levels"):
        read(tmp_path, "level\n1\n2\n3\nno level\n")


def test_a_table_of_facts_keeps_numbers_truths_and_text_apart(tmp_path):
    (tmp_path / "facts.csv").write_text("Mine\n;Level;height;hard;colour\n0;27;1,5;TRUE;red\n1;5;2;false;7\n")
    expected = {"level": [27, 5], "height": [1.5, 2], "hard": [True, False], "colour": ["red", "7"]}
    assert read_table(tmp_path / "facts.csv").to_dict("list") == expected


def test_a_fact_whose_comma_may_mark_thousands_is_refused(tmp_path):
    (tmp_path / "facts.csv").write_text('level,steps\n1,950\n2,"1,200"\n')
    with pytest.raises(InputError, match=r"line 3 .* thousands or decimals"):
        read_table(tmp_path / "facts.csv")
    (tmp_path / "facts.csv").write_text("level;steps\n1;0,950\n2;1,200\n")
    assert read_table(tmp_path / "facts.csv")["steps"].tolist() == [0.95, 1.2]
