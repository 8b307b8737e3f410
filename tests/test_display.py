"""Results show themselves, and each has its table and its plot."""

import base64
import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from bimpala import dual, eigen, envs, load
from bimpala.display import Shown, Table

RESULTS = {
    "envs.evaluate(agent, levels=3, max_steps=4)": "mean_steps",
    "eigen.decompose(agent, 'fc', 'left')": "effective rank",
    "eigen.ablate(agent, keep=[1], levels=2, max_steps=2)": "random k",
    "probes.probe_sites(agent, probes.Concept('distance').examples(run.env, pairs=20), sites=['fc'])": "untrained",
    "dual.attribute(run, dual.decision(agent, run.env.make_level(7).frame))[0]": "raised and lowered it most",
    "analyses.evaluate(run, levels=3, max_steps=4)": "random actions",
    "analyses.decompose(run, action='up', levels=1, top=1, out='o')": "Saved in o",
}


@pytest.mark.slow
def test_results_and_figures_appear_in_a_jupyter_kernel(small_run, tmp_path, monkeypatch):
    import nbclient
    from nbformat.v4 import new_code_cell, new_notebook

    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):  # so the kernel is this Python's own
        monkeypatch.setenv(name, str(tmp_path / name))
    start = (
        "import sys, bimpala\nfrom bimpala import analyses, dual, eigen, envs, probes\n"
        f"assert sys.prefix == {sys.prefix!r}\nrun = bimpala.Run({str(small_run)!r})\nagent = run.agent()"
    )
    sources = [source for made in RESULTS for source in (f"x = {made}\nx", "x.table()", "x.plot()")]
    completion = "get_ipython().kernel.do_complete('bimpala.analyses.', 17)['matches']"
    notebook = new_notebook(cells=[new_code_cell(source) for source in (start, *sources, completion)])
    nbclient.NotebookClient(notebook, startup_timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    shown = []
    for cell in notebook.cells[1:]:
        (output,) = (output for output in cell.outputs if output.output_type != "stream")
        shown.append(output.data)
    for i, word in enumerate(RESULTS.values()):
        result, table, figure = shown[3 * i : 3 * i + 3]
        assert word in result["text/plain"] and word in result["text/html"]
        assert len(result["text/plain"].splitlines()) < 35
        assert "dataframe" in table["text/html"]
        assert np.asarray(Image.open(io.BytesIO(base64.b64decode(figure["image/png"])))).std() > 10
    assert all(name in shown[-1]["text/plain"] for name in ("evaluate", "explain", "load"))


def test_a_users_text_stays_text():
    class Named(Shown):
        def summary(self):
            yield "<b>[red]"
            yield Table("<i>", ["<u>"], [["<script>[/]"]])

    bundle = Named()._repr_mimebundle_()
    assert bundle["text/html"].count("&lt;") == 4
    assert "<b>[red]" in bundle["text/plain"] and "<script>[/]" in bundle["text/plain"]


def test_an_evaluations_table_and_text_give_its_means(maze):
    played = envs.evaluate(maze, levels=4, start_level=0, max_steps=6)
    table = played.table()
    assert table["level"].tolist() == [0, 1, 2, 3]
    assert table[["return", "solved", "steps"]].mean().tolist() == [each.mean for each in played.estimates().values()]
    assert f"{played.mean_steps:.3f}" in str(played)
    assert played.plot().axes[2].patches[0].get_width() == played.mean_steps.mean


def test_a_batch_of_spectra_is_brief_and_its_table_is_whole(maze):
    spectra = eigen.decompose(maze, "stage1.block0.gate", torch.eye(32))
    assert "32 directions, each with 2 eigenfilters of shape [32, 3, 3]" in str(spectra)
    assert len(str(spectra).splitlines()) < 16
    table = spectra.table()
    assert table["value"].tolist() == spectra.values.flatten().tolist()
    own = table[table["direction"] == 5]
    assert own["share"].tolist() == pytest.approx(
        [float(spectra.values[5, 0].abs() / spectra.values[5].abs().sum()), 1]
    )
    assert spectra.plot().axes[1].get_title().startswith("direction 1 of 32")


def test_an_ablation_that_overflowed_says_so(maze):
    played = envs.evaluate(maze, levels=2, max_steps=1)
    study = eigen.Ablation("actions", ("fc",), "size", False, (1, 2), played, (None, played), ())
    assert "overflows" in str(study)
    assert study.table()["solved"].isna().tolist() == [True, False, False]
    assert study.table()["terms"].tolist() == ["top", "top", "intact"]


def test_an_answer_lists_its_account_and_its_first_samples(small_run, frames):
    (answer,) = dual.attribute(small_run, dual.decision(load(small_run), frames[0]), top=50)
    assert f"{answer.output:+.4g}" in str(answer) and f"{answer.opposing[0].score:+.4g}" in str(answer)
    assert len(str(answer).splitlines()) < 35
