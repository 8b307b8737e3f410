import json
import shutil

import pytest

from bimpala.analyses.subject import Subject
from bimpala.report import saved
from bimpala.report.saved import missing, read_cards


@pytest.mark.usefixtures("blank_figures")
def test_what_the_commands_save_is_shown_with_its_own_numbers(cli, small_run, tmp_path):
    agent = shutil.copy(small_run / "agent.safetensors", "mine.safetensors")

    def run(command, *options):
        return cli.json(command, agent, *options, "--out", tmp_path / f"{command}-it")

    play = ("--levels", 2, "--max_steps", 3)
    ablation = run("ablate", "--basis", "actions", "--keep", 1, *play)
    spectrum = run("decompose", "--action", "up", "--levels", 1, "--top", 1)
    tests = run("explain", "--pairs", 20, "--site", "stage2.block1", "--remove", 1, *play)
    probes = run("probe", "--pairs", 20, "--sites", "fc")
    subject = Subject.open(agent)
    analyses, skipped = read_cards(tmp_path, subject)
    assert skipped == {} and len(read_cards(subject.home, subject)[0]) == 4  # where --out was noted
    ablate, decompose, explain, probe = (card.summary for card in analyses)
    assert ablate[0].rows[0][2].startswith(f"{ablation['rows'][0]['mean_steps']:.1f} [")
    assert f"effective rank {spectrum['effective_rank']:.1f}" in decompose[1]
    assert [row[-1] for row in explain[-2].rows[1:]] == [test["verdict"] for test in tests["interventions"][1:]]
    cells, site = dict(zip(probe[0].columns, *probe[0].rows, strict=True)), probes["sites"]["fc"]
    assert (cells["F1"], cells["shuffled"]) == (f"{site['f1']:.3f}", f"{site['controls']['shuffled']['f1']:.3f}")
    for analysis in analyses:
        assert set(analysis.pictures) == {file.stem for file in (tmp_path / analysis.name).glob("*.png")}
    assert list(missing(subject, analyses)) == ["ablate channels"]

    analyses, skipped = read_cards(tmp_path, Subject.open(small_run, at=0))
    assert (analyses, list(skipped.values())) == ([], ["it was made from other weights"] * 4)

    shutil.copytree(tmp_path / "probe-it", tmp_path / "probe-newer")
    (tmp_path / "probe-newer/result.json").write_text(json.dumps(probes | {"format": 2}))
    (tmp_path / "probe-it/result.json").write_text(json.dumps(probes | {"format": 1, "sites": {}}))
    (tmp_path / "ablate-it/result.json").write_text("{")
    (tmp_path / "explain-it/result.json").write_text(json.dumps(tests | {"format": 1, "interventions": [3]}))
    analyses, skipped = read_cards(tmp_path, subject)
    assert [analysis.name for analysis in analyses] == ["decompose-it"]
    assert "upgrade" in skipped.pop("probe-newer")
    assert ["is damaged" in reason for reason in skipped.values()] == [True] * 3

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saved, "MAX_BYTES", 1000)
        assert "at most 1,000 bytes" in read_cards(tmp_path, subject)[1]["decompose-it"]
