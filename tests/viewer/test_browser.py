"""The viewer in a Chromium that can reach no other machine."""

import io
import json
from urllib.parse import parse_qs

import numpy as np
import pytest
from PIL import Image

from benchmarks.viewer import write_huge_cohort
from lobule.palette import FALSE, colour_of
from tests.report.test_browser import chrome  # noqa: F401
from tests.viewer.conftest import CLASS, NAME

DRAWN = """
return document.querySelector('section') && !document.querySelector('.leaflet-zoom-anim')
    && [...document.images].every(image => image.complete && image.style.opacity == 1)
"""


@pytest.fixture
def browser(chrome):  # noqa: F811
    chrome.set_window_size(1000, 700)
    chrome.get_log("performance")
    yield chrome
    chrome.get("about:blank")
    assert chrome.get_log("browser") == []


def until(browser, condition):
    from selenium.webdriver.support.wait import WebDriverWait

    return WebDriverWait(browser, 120, 0.05).until(lambda _: condition())


def texts(browser, selector):
    return [each.text for each in browser.find_elements("css selector", selector)]


def seen(browser, right=0):
    """The colour on the screen at the middle of the map, or so many pixels to its right."""
    until(browser, lambda: browser.execute_script(DRAWN))
    picture = np.array(Image.open(io.BytesIO(browser.find_element("id", "map").screenshot_as_png)), int)
    return picture[len(picture) // 2, picture.shape[1] // 2 + right, :3]


def open_anew(browser, address):
    browser.get("about:blank")
    browser.get(address)


def test_the_list_sorts_and_leads_to_a_place_that_a_link_brings_back(serve, in_evaluated, browser):
    client = serve(run="scored")
    browser.get(client.address)
    until(browser, lambda: texts(browser, "td a"))
    for order in (["sealed", NAME, "c", "b"], ["c", NAME, "sealed", "b"]):
        browser.find_element("xpath", "//th/button[.='age']").click()
        assert texts(browser, "td a") == order
    browser.find_element("id", "search").send_keys("IMG")
    assert texts(browser, "td a") == [NAME]
    browser.find_element("css selector", "td a").click()
    seen(browser)
    assert texts(browser, "#slide h1") == [NAME]
    assert texts(browser, "section > label:has(:checked)") == ["Errors"]

    # The false cell is at (70, 70).
    open_anew(browser, browser.current_url.partition("&")[0] + "&x=70&y=70&zoom=2")
    tinted = seen(browser)
    assert texts(browser, "#scale") == ["20 µm"]
    assert browser.find_element("id", "scale").size["width"] == 20 / 0.5 * 2**2
    browser.find_element("css selector", "input[type=range]").send_keys("\ue010")  # End
    assert tuple(seen(browser)) == FALSE != tuple(tinted)
    for name in ("false", "Truth"):
        browser.find_element("xpath", f"//label[contains(., '{name}')]/input").click()
    bare = seen(browser)
    assert np.abs(0.75 * np.array(FALSE) + 0.25 * bare - tinted).max() < 3

    open_anew(browser, browser.current_url)
    assert np.array_equal(seen(browser), bare)
    assert texts(browser, "section > label:has(:checked)") == ["Errors", "Truth"]
    assert CLASS in browser.find_element("id", "layers").text
    assert browser.find_elements("css selector", "b, img:not(.leaflet-tile)") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = {e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"}
    assert {url for url in asked if not url.startswith((client.address, "data:"))} == set()


def test_a_million_cells_on_a_huge_slide_reach_the_browser_as_a_few_tiles(serve, study, browser):
    browser.get(serve(cohort=str(write_huge_cohort(study))).address + "#slide=huge&opacity:Predictions=1")
    glass, left, right = (seen(browser, offset) for offset in (-170, -40, 40))
    for cells, colour in ((left, colour_of(0)), (right, colour_of(1))):
        # 7,100 cells of 8 µm to the square millimetre cover 45% of it.
        alpha = 0.2 + 0.8 * 0.45
        assert np.abs(cells - (alpha * np.array(colour) + (1 - alpha) * glass)).max() < 20
    assert sum(int(count.replace(",", "")) for count in texts(browser, ".number")) == 1_000_000
    assert texts(browser, "#scale") == ["10 mm"]

    browser.find_element("css selector", ".leaflet-control-zoom-in").click()
    until(browser, lambda: texts(browser, "#scale") == ["5 mm"])
    place = parse_qs(browser.current_url.partition("#")[2])
    assert place["zoom"] == ["-7"]
    assert abs(int(place["x"][0]) - 50_000) <= 256
    seen(browser)
    assert len(browser.find_elements("css selector", "#map *")) < 100
