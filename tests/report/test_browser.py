"""The pages in Chromium with no network, each copied away from every other file."""

import base64
import csv
import json
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest

from lobule import api
from lobule.tables import read_table
from tests.report.conftest import LABEL, PATIENT, SITE

OFFLINE = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver (apt install chromium chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    for argument in OFFLINE:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.set_network_conditions(offline=True, latency=0, throughput=0)
        yield chrome


@pytest.fixture(params=["plain", "compared", "analysed"])
def results(request, in_trained):
    if request.param == "analysed":
        reads = {"first": [1, 2, 3, 1, 2, 3], PATIENT: [1, 2, 2, 1, 3, 3], SITE: [1, 1, 3, 1, 2, 3]}
        cases = {"patient_id": [PATIENT, "=1+1", "P"] * 2, "slide_id": list("abcdef"), "object_id": "1"}
        pd.DataFrame(cases | reads).to_csv("readers.csv", index=False)
        api.analyse(analysis="agreement", table="readers.csv", out="analysed")
    return in_trained / request.param


def test_a_page_needs_nothing_else_and_names_stay_text(browser, results, tmp_path):
    page = shutil.copy(results / "report.html", tmp_path / "sent.html")
    browser.get_log("performance")
    browser.get(page.as_uri())
    for folded in browser.find_elements("tag name", "summary"):
        folded.click()

    assert browser.execute_script("return navigator.onLine") is False
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [
        event["params"]["request"]["url"]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
    ]
    assert [url for url in asked if not url.startswith("data:")] == [page.as_uri()]
    assert browser.get_log("browser") == []
    pictures = browser.execute_script(
        "return [...document.images].map(image => [image.naturalWidth, image.src])"
    )
    assert pictures
    assert all(width for width, _ in pictures)

    assert PATIENT in [cell.text for cell in browser.find_elements("xpath", "//td[contains(., '1+1')]")]
    assert browser.find_elements("css selector", "b, i, script") == []
    drawn = {
        base64.b64decode(url.partition(",")[2]) for _, url in pictures if url.startswith("data:image/svg")
    }
    assert drawn == {path.read_bytes() for path in results.glob("figures/*.svg")}

    cells = [
        cell
        for path in results.rglob("*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    ]
    assert {PATIENT, "'=1+1"} <= set(cells)
    assert not [cell for cell in cells if cell.startswith("=")]
    assert {PATIENT, "=1+1"} <= set(read_table(results / "patients.csv").frame["patient_id"])


def test_names_stay_text_in_figures(trained):
    def texts(name):
        return set(ElementTree.parse(trained / "plain" / "figures" / f"{name}.svg").getroot().itertext())

    assert {f"site: {SITE} (3)", "site: 南 (3)"} <= texts("subgroups")
    assert all(LABEL in texts(name) for name in ("roc", "calibration", "confusion"))
