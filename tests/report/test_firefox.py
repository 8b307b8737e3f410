"""Back, the keyboard and a phone's width in a stock Firefox, which Playwright cannot drive."""

import shutil

import pytest

from bimpala.report.page import write_report

pytestmark = pytest.mark.slow
marionette = pytest.importorskip("marionette_driver", reason="needs Firefox, and pip install '.[firefox]'")
Keys = marionette.keys.Keys
OFFLINE = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}


@pytest.fixture(scope="module")
def report(small_run, tmp_path_factory):
    return write_report(small_run, tmp_path_factory.mktemp("page") / "report.html", levels=[1, 7], max_steps=6).path


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    if (program := shutil.which("firefox")) is None:
        pytest.skip("there is no firefox on PATH")
    log = str(tmp_path_factory.mktemp("firefox"))
    browser = marionette.marionette.Marionette(
        app="fxdesktop", bin=program, port=0, headless=True, gecko_log=log, prefs=OFFLINE
    )
    browser.start_session()
    browser.timeout.implicit = 20
    yield browser
    browser.cleanup()


def find(firefox, selector):
    return firefox.find_element("css selector", selector)


def press(firefox, *keys):
    sequence = firefox.actions.sequence("key", "keyboard")
    for key in keys:
        sequence.key_down(key).key_up(key)
    sequence.perform()


def view(firefox):
    find(firefox, ".chance")
    controls = [find(firefox, f"#{name}").get_property("value") for name in ("episode", "step")]
    return [*controls, find(firefox, "#frame").get_attribute("src"), find(firefox, "#attribute").text]


def test_keys_work_after_a_click_and_back_keeps_the_view(firefox, report):
    firefox.navigate(report.as_uri())
    first = view(firefox)
    find(firefox, ".node").click()
    find(firefox, "#result td").click()
    press(firefox, "]", Keys.ARROW_RIGHT, Keys.ARROW_RIGHT)
    marionette.Wait(firefox).until(lambda _: "#level=7&step=2&node=" in firefox.get_url())
    chosen = view(firefox)
    assert chosen[2] != first[2] and "--level 7 --step 2" in chosen[-1]
    firefox.navigate("about:blank")
    for come_back in (firefox.go_back, firefox.refresh):
        come_back()
        assert view(firefox) == chosen


def test_a_phone_stacks_panels_and_nothing_overflows(firefox, report):
    phone = report.with_name("phone.html")  # a window cannot be this narrow
    phone.write_text('<iframe src="report.html" width="390" height="800" style="border: 0"></iframe>')
    firefox.navigate(phone.as_uri())
    firefox.switch_to_frame(find(firefox, "iframe"))
    tops = [panel.rect["y"] for panel in firefox.find_elements("css selector", "#spectra canvas")]
    assert len(tops) == 6 and tops == sorted(set(tops))
    window, page = firefox.execute_script("return [window.innerWidth, document.documentElement.scrollWidth]")
    assert page <= window == 390
