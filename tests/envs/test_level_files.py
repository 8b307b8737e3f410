"""Files of levels, as people save them."""

import pandas as pd
import pytest

from bimpala import InputError
from bimpala.envs import level_files
from bimpala.envs.level_files import read_levels, read_table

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
        ("A title\nlevel\n27\n1,043\n", "line 4"),
        ("level,note\n1,043,x\n", "line 2"),
        ("level\n27,37,43\n", "line 2"),
        ("level;note\n27;a\n12.000;b\n", "'12.000'"),
        ("12,500", "'12,500'"),
        ("27, 1,043", "'1,043'"),
        ("27\n\n1.23457E+08\n", "'1.23457E"),
        ("2.750000000000000000e+01\n5\n", "'2.75"),
        ("0\t27\n1\t5\n", "column `level`"),
        ("0\n27\n5\n", "pandas' header"),
        ('level\tnote\n1\t"stuck\n3\tok\n', "not a table"),
        ("level\n2.5\n", "'2.5'"),
        ("score,level\n1,5\n2\n", "where a level should be"),
        ("level,Level\n1,2\n", "one `level` column"),
        ("level\n-3\n", "between 0 and"),
        ("level\n", "names no level"),
        ("", "names no level"),
        (b"PK\x03\x04\x00\xff\x10", "level"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_a_table_may_have_its_levels_as_its_index_or_in_capitals(tmp_path):
    for table in (TABLE, TABLE.set_index("level"), TABLE.rename(columns=str.title)):
        table.to_parquet(tmp_path / "levels.parquet")
        assert read_levels(tmp_path / "levels.parquet", 99) == read_levels(table, 99) == [5, 27]
    with pytest.raises(InputError, match="one `level` column"):
        read_levels(TABLE[["score"]], 99)


def test_levels_may_count_from_zero(tmp_path):
    assert read(tmp_path, "".join(f"{level}\n" for level in range(10))) == list(range(10))


def test_a_list_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(level_files, "MAX_LEVELS", 2)
    with pytest.raises(InputError, match="number of levels"):
        read(tmp_path, "level\n1\n2\n3\n")


def test_a_missing_fact_is_a_missing_number_however_it_is_written(tmp_path):
    (tmp_path / "facts.csv").write_text('"","level","width"\n"1",1,NA\n"2",2,\n"3",3,NaN\n"4",4,5e-1\n')
    width = read_table(tmp_path / "facts.csv")["width"]
    assert width.isna().tolist() == [True, True, True, False] and width[3] == 0.5


def test_two_facts_of_one_name_are_refused(tmp_path):
    (tmp_path / "facts.csv").write_text("level,width,width\n1,2,3\n")
    with pytest.raises(InputError, match="'width'"):
        read_table(tmp_path / "facts.csv")


def test_text_from_windows_keeps_its_letters(tmp_path):
    (tmp_path / "facts.csv").write_bytes("level;food\r\n27;Käse\r\n".encode("cp1252"))
    assert read_table(tmp_path / "facts.csv")["food"].tolist() == ["Käse"]


def test_a_table_of_facts_keeps_numbers_truths_and_text_apart(tmp_path):
    (tmp_path / "facts.csv").write_text("Mine\n;Level;height;hard;colour\n0;27;1,5;TRUE;red\n1;5;2;false;7\n")
    expected = {"level": [27, 5], "height": [1.5, 2], "hard": [True, False], "colour": ["red", "7"]}
    assert read_table(tmp_path / "facts.csv").to_dict("list") == expected


def test_a_fact_whose_comma_may_mark_thousands_is_refused(tmp_path):
    (tmp_path / "facts.csv").write_text('level,steps\n1,950\n2,"1,200"\n')
    with pytest.raises(InputError, match=r"1,200.* thousands or decimals"):
        read_table(tmp_path / "facts.csv")
    (tmp_path / "facts.csv").write_text("level;steps\n1;0,950\n2;1,200\n")
    assert read_table(tmp_path / "facts.csv")["steps"].tolist() == [0.95, 1.2]
