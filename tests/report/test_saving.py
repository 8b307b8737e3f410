"""A page never takes the place of anything but its own earlier self."""

import pytest

from bimpala import InputError
from bimpala.report.saving import save_page

FIRST, SECOND = (f"<title>agent · bimpala report</title>{words}" for words in ("first", "second"))


def test_a_page_of_the_same_settings_is_brought_up_to_date(tmp_path):
    path = tmp_path / "report.html"
    assert [save_page(path, text, {"seed": 0}) for text in (FIRST, SECOND)] == [None, None]
    assert list(tmp_path.iterdir()) == [path] and path.read_text().startswith(SECOND)


@pytest.mark.parametrize("earlier", ["other settings", "edited", "an earlier release's"])
def test_any_other_page_is_kept_under_another_name(tmp_path, earlier):
    path = tmp_path / "report.html"
    save_page(path, FIRST, {"seed": int(earlier == "other settings")})
    kept = {"edited": path.read_text().replace("first", "my notes"), "an earlier release's": FIRST}
    path.write_text(text := kept.get(earlier, path.read_text()))
    moved = save_page(path, SECOND, {"seed": 0})
    assert moved.read_text() == text and path.read_text().startswith(SECOND)


def test_a_file_that_is_no_report_is_left_alone(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("my notes")
    with pytest.raises(InputError, match="--out"):
        save_page(path, FIRST, {})
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "my notes"
