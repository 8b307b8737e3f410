"""The page, in a real browser."""

import base64
import io
import re
import shlex
import shutil
from itertools import pairwise
from urllib.parse import urlencode

import numpy as np
import pytest
import torch
from PIL import Image
from pypdf import PdfReader
from training import DEFAULT_SHAPE

import bimpala
from bimpala import dual, eigen
from bimpala.analyses.subject import Subject
from bimpala.envs import ProcGen, evaluate, play
from bimpala.envs.maze import Maze
from bimpala.nn import Origin
from bimpala.report.page import write_report
from bimpala.viz.png import DPI

pytestmark = pytest.mark.slow

QUIET = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
NAME = "it's <b>a $run {{ 1 }} <!--<script>"
LEVELS, STEPS, SEED = [1_000_001, 7], 6, 3


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET.split())


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    folder = train(DEFAULT_SHAPE, folder=tmp_path_factory.mktemp("report") / NAME)
    bimpala.analyses.ablate(folder, basis="actions", keep=[1], levels=2, max_steps=2)
    write_report(folder, folder / "report.html", levels=LEVELS, max_steps=STEPS, seed=SEED)
    return folder


@pytest.fixture
def visit(browser):
    """Opens a page offline. The test fails if its script does, or if it asks for any other file."""
    context, problems = browser.new_context(offline=True), []

    def visit(path, width=1280, place=""):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri() + place)
        page.wait_for_selector(".chance")
        return page

    yield visit
    context.close()
    assert problems == []


def pixels(uri, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert(mode))


def top_of(page, selector):
    return page.locator(selector).bounding_box()["y"]


def numbers(page, selector):
    return [float(text.replace("−", "-").rstrip("%")) for text in page.locator(selector).all_inner_texts()]


@torch.no_grad()
def test_keys_and_slider_show_the_agents_own_frames_and_numbers(run, visit):
    agent, page = bimpala.load(run), visit(run / "report.html")
    episodes = play(agent, LEVELS, max_steps=STEPS, seed=SEED)

    def check(episode, step):
        frame = episodes[episode].frames[step]
        assert page.inner_text("#position") == f"step {step} / {len(episodes[episode].actions) - 1}"
        assert np.array_equal(pixels(page.get_attribute("#frame", "src")), frame)
        (logits,), (value,) = agent(frame[None])
        p = 100 * logits.softmax(dim=0).numpy()
        moves = [p[:3].sum(), p[3], p[5], p[6:9].sum(), p[4] + p[9:].sum()]
        assert numbers(page, ".chance span:last-child") == pytest.approx(moves, abs=0.051)
        assert numbers(page, "#value") == pytest.approx([float(value)], abs=6e-4)

    check(0, 0)
    for key, place in (("ArrowLeft", (0, 0)), ("ArrowRight", (0, 1)), ("]", (1, 0)), ("[", (0, 0))):
        page.keyboard.press(key)
        check(*place)
    page.locator("#step").fill("3")
    check(0, 3)
    page.locator("#step").press("ArrowLeft")  # once, though both the slider and the page listen
    check(0, 2)
    page.click("#toggle")
    page.locator("#position", has_text="step 5").wait_for()
    check(0, 5)
    assert page.inner_text("#toggle") == "Play"


def step_that(run, stays):
    """The first step at which the agent's action does nothing, or the first after step 0 at which it moves."""
    (episode,) = play(bimpala.load(run), LEVELS[:1], max_steps=STEPS, seed=SEED)
    return next(i for i, action in enumerate(episode.actions) if i and (action == 4 or action > 8) == stays)


@pytest.mark.parametrize("stays", [False, True])
def test_the_copied_command_gives_the_training_frames_that_are_shown(run, visit, cli, stays):
    page = visit(run / "report.html")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#step").fill(str(step_that(run, stays)))
    page.click("#training .copy")
    page.wait_for_selector("text=Copied")
    _, *words = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert ("stay" in words) == stays
    answer = cli.json(*words, "--top", 3, "--out", "answer")
    frame = pixels(page.get_attribute("#frame", "src")).copy()
    (again,) = dual.attribute(run, dual.decision(bimpala.load(run), frame, action=words[-1]), top=3)
    for side, key in (("supporting", "top"), ("opposing", "opposing")):
        assert numbers(page, f"#{side} b") == pytest.approx([sample["score"] for sample in answer[key]], rel=6e-3)
        figures = page.locator(f"#{side} figure").all()
        for figure, sample, kept in zip(figures, answer[key], getattr(again, side), strict=True):
            assert "level {level}\nepisode step {step}\nenvironment step {id}".format_map(sample) in figure.inner_text()
            assert sample["id"] == kept.id
            assert np.array_equal(pixels(figure.locator("img").get_attribute("src")), kept.frame)


@torch.no_grad()
def test_a_stay_step_is_explained_by_all_seven_actions_that_stay(run, visit):
    agent = bimpala.load(run)
    page = visit(run / "report.html", place=f"#level={LEVELS[0]}&step={step_that(run, stays=True)}")
    (logits,), _ = agent(pixels(page.get_attribute("#frame", "src"))[None].copy())
    staying = [4, *range(9, 15)]
    chance = f"{float(logits.softmax(dim=0)[staying].sum()):.1%}"
    assert page.inner_text(".chance.taken").split() == ["stay", chance]
    assert chance in page.inner_text("#chosen")
    assert sum(numbers(page, "#feeds b")) == pytest.approx(float(logits[staying].mean() - logits.mean()), abs=4e-3)
    assert f"is {float(logits[staying].mean()):+.3f}".replace("-", "−") in page.inner_text("#account")


def test_a_chosen_node_shows_what_feeds_it_where_it_looks_and_the_command_for_its_history(run, visit, cli):
    agent, page = bimpala.load(run), visit(run / "report.html")
    whole = cli.json(*shlex.split(page.inner_text("#command"))[1:], "--nodes", 10, "--out", "circuit")
    assert sum(numbers(page, "#feeds b")) == pytest.approx(whole["output"], abs=4e-3)
    names = [button.get_attribute("title") for button in page.locator(".node").all()]
    assert set(names) == {"output", *(row["node"] for row in whole["nodes"])}

    frame = play(agent, LEVELS[:1], max_steps=1)[0].frames[0]
    found = eigen.circuit(agent, frame, action=whole["action"], centred=True, nodes=10)
    node = next(node for node in found.kept if node.place)
    page.click(f'.node[title="{node.name}"]')
    assert page.inner_text("#node").startswith(node.name)
    assert page.locator("#feeds span").count() == min(len(found.inflow(node.name)), 7)
    drawn = pixels(page.get_attribute("#looks .map", "src"), "RGBA").astype(float)
    expected = found.pixels_of(node.name)[node.name]
    assert np.corrcoef(((drawn[..., 0] - drawn[..., 2]) * drawn[..., 3]).ravel(), expected.ravel())[0, 1] > 0.9
    box, place = (page.locator(f"#looks {part}").bounding_box() for part in (".seen", ".place"))
    centre = [(place[a] + place[b] / 2 - box[a]) / box[b] * 64 - 0.5 for a, b in (("x", "width"), ("y", "height"))]
    assert centre == pytest.approx(found.centre(node.site, node.place), abs=0.3)
    answer = cli.json(*shlex.split(page.inner_text("#command"))[1:], "--out", "answer")
    assert answer["output"] == pytest.approx(node.filter.eigenvalue, rel=1e-4)

    page.click(".node[title=output]")
    source = page.locator("#feeds .link").first.inner_text()
    page.locator("#feeds .link").first.press("Enter")
    assert page.locator(".node[aria-pressed=true]:focus").get_attribute("title") == source


def view(page):
    controls = [page.input_value(f"#{name}") for name in ("episode", "step")]
    return [*controls, page.get_attribute("#frame", "src"), *page.locator(".panels").all_inner_texts()]


def test_the_address_keeps_the_view_for_back_for_reload_and_for_another_reader(run, visit):
    page = visit(run / "report.html")
    first = view(page)
    page.select_option("#episode", index=1)
    page.locator("#step").fill("4")
    page.locator(".node").first.click()
    place = "#level=7&step=4&" + urlencode({"node": page.locator(".node").first.get_attribute("title")})
    chosen = view(page)
    page.click("nav a >> text=Policy")
    assert view(page) == chosen and top_of(page, "#policy") == pytest.approx(0, abs=2)
    linked = visit(run / "report.html", place=address(page))
    assert view(linked) == chosen and top_of(linked, "#policy") == pytest.approx(0, abs=2)
    page.go_back()
    page.wait_for_url(f"**{place}")
    assert view(page) == chosen
    assert chosen != first and "--level 7 --step 4" in chosen[-1]
    page.goto("about:blank")
    for come_back in (page.go_back, page.reload):
        come_back()
        page.wait_for_selector(".chance")
        assert view(page) == chosen
    shared = visit(run / "report.html", place=place)
    assert view(shared) == chosen and top_of(shared, ".viewer") == pytest.approx(0, abs=2)
    assert shared.is_hidden("#absent")
    assert view(visit(run / "report.html", place="#level=<b>&step=x&node=")) == first


def address(page):
    return page.evaluate("location.hash")


def test_back_undoes_a_change_of_level_and_then_a_link(run, visit):
    page = visit(run / "report.html")
    first = view(page)
    page.click("nav a >> text=Play")
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    stepped = view(page)
    page.keyboard.press("]")
    changed = view(page)
    assert first != stepped != changed
    for move, expected in ((page.go_back, stepped), (page.go_back, first), (page.go_forward, stepped)):
        move()
        assert view(page) == expected == view(visit(run / "report.html", place=address(page)))


@pytest.mark.parametrize("width", [390, 1280])
def test_the_first_print_reaches_the_footer(run, visit, width):
    page = visit(run / "report.html", width=width)
    sheets = PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    assert Subject.open(run).weights in sheets[-1].extract_text()


def test_bars_keep_their_colours_on_paper_and_in_high_contrast(run, visit):
    page = visit(run / "report.html")
    page.emulate_media(media="print", forced_colors="active")
    for bar in (page.locator(".chance.taken i"), page.locator("#feeds i").first):
        assert bar.evaluate("bar => getComputedStyle(bar).printColorAdjust") == "exact"
        drawn = np.asarray(Image.open(io.BytesIO(bar.screenshot())).convert("RGB")).astype(int)
        assert np.ptp(drawn, axis=2).max() > 50


def test_a_slow_click_on_a_node_during_play_chooses_it(run, visit):
    page = visit(run / "report.html")
    page.locator(".viewer").evaluate("viewer => viewer.scrollIntoView()")
    box = page.locator(".node").first.bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 20)
    page.keyboard.press("p")
    page.mouse.down()
    page.wait_for_timeout(600)  # longer than a step of Play
    page.mouse.up()
    assert page.locator(".node").first.get_attribute("aria-pressed") == "true"


def test_on_a_phone_a_tapped_nodes_map_comes_into_view_and_commands_break_only_before_flags(run, visit):
    page = visit(run / "report.html", width=390)
    page.locator(".node").first.evaluate("node => node.scrollIntoView({block: 'end'})")
    page.locator(".node").first.click()
    box = page.locator("#looks").bounding_box()
    assert 0 <= box["y"] <= 800 - box["height"]
    flags = page.locator("#attribute span").all()[1:]
    assert flags and all(flag.inner_text().startswith("--") and flag.bounding_box()["height"] < 25 for flag in flags)


def test_the_sentence_on_a_move_names_the_largest_part_of_its_circuit(run, visit, cli):
    page = visit(run / "report.html")
    whole = cli.json(*shlex.split(page.inner_text("#command"))[1:], "--out", "circuit")
    parts = [region["score"] for region in whole["regions"].values()] + [whole["base"]]
    said = [float(x.replace("−", "-")) for x in re.findall(r"\(([+−][\d.e-]+)\)", page.inner_text("#verdict"))]
    rounding = 2e-3 * max(map(abs, parts))  # the page is in float32, and the command in float64
    assert said == pytest.approx([x for x in (max(*parts, 0), min(*parts, 0)) if x], rel=1e-2, abs=rounding)


def test_a_long_episode_is_shown_to_its_end_with_the_names_of_its_inputs_and_actions(visit, tmp_path, cli):
    env = bimpala.envs.Gymnasium("MountainCar-v0", input_names="auto", action_names="auto")
    agent = bimpala.nn.MLP.of(env, hidden=2)
    agent.origin = Origin(env.as_task())
    bimpala.save(agent, "car.safetensors")
    page = visit(write_report("car.safetensors", tmp_path / "car.html", levels=[1]).path, place="#level=1&step=199")
    (episode,) = play(agent, [1])
    assert "failed" in page.inner_text("#episode") and page.inner_text("#position") == "step 199 / 199"
    assert page.locator("#numbers span:first-child").all_inner_texts() == ["position", "velocity"]
    assert numbers(page, "#numbers span:last-child") == pytest.approx(episode.frames[199], rel=6e-3)
    found = cli.json(*shlex.split(page.inner_text("#command"))[1:])
    assert found["action"] == env.action_names[episode.actions[199]] and found["step"] == 199


def test_an_address_for_what_is_not_in_the_page_says_so(run, visit):
    page = visit(run / "report.html", place="#level=5&step=2")
    assert "asks for level 5, which is not in this page" in page.inner_text("#absent")
    assert top_of(page, "#absent") == pytest.approx(0, abs=2) and page.input_value("#step") == "0"
    assert shlex.split(page.inner_text("#absent code")) == [
        "bimpala",
        "report",
        str(run),
        "--level",
        "5",
        "--seed",
        "3",
    ]
    page.evaluate("location.hash = 'level=7&step=99'")
    page.wait_for_selector("text=step 99 of level 7")
    page.keyboard.press("ArrowRight")
    assert page.is_hidden("#absent")


@pytest.mark.parametrize("width", [390, 1280])
def test_enlarging_makes_every_figure_larger(run, visit, width):
    page = visit(run / "report.html", width=width)
    for button in page.locator(".enlarge:visible").all():
        before = max(each.bounding_box()["width"] for each in button.locator("img:visible, canvas").all())
        button.click()
        assert page.locator("#enlarged img").bounding_box()["width"] > before
        page.keyboard.press("Escape")


def test_keys_work_after_a_click_and_with_altgr_and_tab_reaches_copy(run, visit):
    page = visit(run / "report.html")
    page.click("#result td")
    page.keyboard.press("ArrowRight")
    page.click("#curves .enlarge")
    assert page.get_attribute("#enlarged[open] img", "src") == page.get_attribute("#curves img", "src")
    for key in ("ArrowRight", "Escape", "ArrowRight"):  # the first is the open picture's
        page.keyboard.press(key)
    assert page.input_value("#step") == "2"
    for keys, level in (("Control+]", LEVELS[0]), ("Control+Alt+]", LEVELS[1])):  # Windows reports AltGr as the second
        page.keyboard.press(keys)
        assert f"--level {level} " in page.inner_text("#attribute")

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.focus("#circuit .copy")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    page.wait_for_selector("text=Copied")
    assert page.evaluate("navigator.clipboard.readText()") == page.inner_text("#attribute")


def test_a_phone_hides_no_column_and_stacks_panels_at_a_size_that_can_be_read(run, visit):
    page = visit(run / "report.html", width=390)
    page.click("#ablations summary")
    page.wait_for_selector("#ablations .listed")
    cells = page.locator("#ablations td")
    assert max(cell.bounding_box()["x"] + cell.bounding_box()["width"] for cell in cells.all()) < 390
    names = cells.evaluate_all("all => all.map(cell => getComputedStyle(cell, '::before').content)")
    assert names[:4] == ['"solved"', '"steps"', '"random k: solved"', '"random k: steps"']
    assert page.locator("#result .listed").count() == 0
    panels = page.locator("#spectra canvas")
    boxes = [panel.bounding_box() for panel in panels.all()]
    assert len(boxes) == 6 and all(above["y"] + above["height"] <= below["y"] for above, below in pairwise(boxes))
    scales = page.locator(".stacked canvas:visible").evaluate_all("all => all.map(c => c.clientWidth / c.width)")
    assert min(scales) * 8 * DPI / 72 > 9  # the smallest text has 8 points
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_mouse_and_the_cheese_are_marked_where_the_frame_has_them_and_stay_has_one_name(run, visit):
    page, stayed = visit(run / "report.html"), 0
    (episode,), game = (
        play(bimpala.load(run), LEVELS[:1], max_steps=STEPS, seed=SEED),
        ProcGen.of(bimpala.load(run)).make_level(LEVELS[0]),
    )
    for action in episode.actions.tolist():
        maze, tile = Maze.of(game), page.locator("#looks .seen").first
        box = tile.bounding_box()
        for name, cell in (("mouse", maze.mouse), ("cheese", maze.cheese)):
            mark = tile.locator(f".{name}").bounding_box()
            x, y = ((mark[a] + mark[b] / 2 - box[a]) / box[b] * maze.size for a, b in (("x", "width"), ("y", "height")))
            assert (int(x), maze.size - 1 - int(y)) == cell
        if action == 4 or action > 8:
            stayed += 1
            assert set(page.locator(".action").all_inner_texts()) == {"“stay”"}
            assert "has 7 such actions" in page.inner_text("#chosen")
        game.step(action)
        page.keyboard.press("ArrowRight")
    assert stayed and np.array_equal(pixels(page.get_attribute("#end img", "src")), game.frame)


def test_every_section_opens_with_a_finding(run, visit):
    page = visit(run / "report.html")
    assert page.locator("section > h2 + .finding").count() == page.locator("nav a").count() == 6
    played = evaluate(bimpala.load(run), levels=100, max_steps=STEPS, seed=SEED)
    assert f"solves {played.solved.mean:.0%}" in page.inner_text("#result .finding")


def test_names_stay_text_and_nothing_overflows_a_phone(run, visit):
    page = visit(run / "report.html", width=360)
    assert page.inner_text("h1") == str(run)
    assert shlex.split(page.inner_text("#skipped .command code")) == ["bimpala", "diagnose", str(run)]
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("[...document.querySelectorAll('main img')].every(image => image.naturalWidth > 0)")
    sections = ["Result", "Play", "Learning", "Policy", "Eigenvectors", "Ablations"]
    assert page.locator("nav a").all_inner_texts() == sections


def test_a_relu_agent_of_another_game_has_only_the_parts_that_apply(visit, tmp_path):
    agent = bimpala.Agent(gate="relu", channels=4, hidden=8)
    agent.origin = Origin(bimpala.envs.ProcGen("plunder").as_task())
    bimpala.save(agent, tmp_path / "relu.safetensors")
    report = write_report(tmp_path / "relu.safetensors", tmp_path / "relu.html", levels=[1], max_steps=2)
    page = visit(report.path)
    page.click("#forward")
    assert (report.missing, page.locator("nav a").all_inner_texts()) == ((), ["Result", "Play"])
    assert (page.inner_text("#position"), page.locator(".chance").count()) == ("step 1 / 1", 15)
    assert "must shoot enemy ships" in page.inner_text("#result")
    assert not re.search("`|1 episodes|mouse|cheese|pink|shaded|causal", page.inner_text("main"))
    assert page.locator("#training").count() == 0 and page.locator("#circuit .node").count() == 13
