"""The pages in Chromium with no network, each copied away from every other file, and MLflow's run list."""

import base64
import csv
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from lobule import UserError, api
from lobule.report.document import Section, write_document
from lobule.tables import read_table
from lobule.tracking.view import LOCAL_ADDRESS
from tests.cohorts import TINY, write_cohort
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
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
OVERFLOWING = (
    "return [...document.querySelectorAll('html, .scroll')].filter(e => e.scrollWidth > e.clientWidth).length"
)


@pytest.fixture(scope="module")
def chrome():
    """It can reach no other machine."""
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver (apt install chromium chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    for argument in OFFLINE:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


@pytest.fixture
def browser(chrome):
    chrome.set_network_conditions(offline=True, latency=0, throughput=0)
    yield chrome
    chrome.delete_network_conditions()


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
    browser.set_window_size(1366, 768)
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
    assert browser.execute_script(OVERFLOWING) == 0
    pictures = browser.execute_script(
        "return [...document.images].map(image => [image.naturalWidth, image.src])"
    )
    assert pictures
    assert all(width for width, _ in pictures)

    assert PATIENT in [cell.text for cell in browser.find_elements("xpath", "//td[contains(., '1+1')]")]
    assert browser.find_elements("css selector", "b, i") == []
    assert len(browser.find_elements("tag name", "script")) == 1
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


def test_wide_tables_fit_the_page_and_pictures_enlarge(browser, tmp_path):
    names = {f"median_area_of_kind_{n}_um2": [-1.2345e-5 * n, 123456.0] for n in range(20)}
    table = pd.DataFrame({"patient_id": ["W" * 25, "x" * 200], "note": "some words " * 12, **names})
    section = Section("Wide", tables={"wide": table}, pictures=[("tissue", np.zeros((60, 60, 3), np.uint8))])
    write_document(tmp_path, "Title", False, "The finding.\n\nThe rest.", [section])
    browser.set_window_size(1366, 768)
    browser.get((tmp_path / "report.html").as_uri())
    assert browser.find_element("css selector", "h1 + p").text == "The finding."
    assert browser.execute_script(OVERFLOWING) == 0
    assert "Median area of kind 19 (µm²)" in [cell.text for cell in browser.find_elements("tag name", "th")]
    picture, widths = browser.find_element("tag name", "img"), []
    for _ in range(2):
        picture.click()
        widths.append(picture.size["width"])
    assert widths[0] > 1300 > 300 > widths[1]


def test_names_stay_text_in_figures(trained):
    def texts(name):
        return set(ElementTree.parse(trained / "plain" / "figures" / f"{name}.svg").getroot().itertext())

    assert {f"site: {SITE} (3)", "site: 南 (3)"} <= texts("subgroups")
    assert all(LABEL in texts(name) for name in ("roc", "calibration", "confusion"))


@contextmanager
def mlflow_ui():
    """`mlflow ui` in the working folder, on a free port of this machine. Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "ui", "--port", str(port), "--workers", "1"]
    # Its job queue would start several more processes.
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, env=variables, start_new_session=True) as server:
        try:
            for _ in range(900):
                assert server.poll() is None
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


# The text of each cell of the run list that shows without scrolling, by row and then by column heading.
VISIBLE_CELLS = """
const headings = Object.fromEntries([...document.querySelectorAll('.ag-header-cell')].map(
    cell => [cell.getAttribute('col-id'), cell.innerText.trim()]));
const rows = [];
for (const cell of document.querySelectorAll('.ag-cell')) {
    const box = cell.getBoundingClientRect();
    if (cell.contains(document.elementFromPoint(box.left + 40, box.top + box.height / 2)))
        (rows[cell.parentElement.getAttribute('row-index')] ??= {})[headings[cell.getAttribute('col-id')]] =
            cell.innerText.trim();
}
return rows;
"""


def test_the_link_that_train_prints_opens_the_runs_and_their_pages(chrome, study, monkeypatch, capsys):
    from selenium.webdriver.support.wait import WebDriverWait

    quick = {"cohort": write_cohort(study / "data" / "ducts", 4, side=64), "folds": 2, "steps": 2}
    # So short a run finds nothing at the usual threshold, and zeros would prove little.
    quick["threshold"] = 0.01
    metrics = json.loads((api.train(*TINY, **quick, out="first") / "metrics.json").read_text())
    link = re.search(r"MLflow +run `mlflow ui`, then open (\S+)", capsys.readouterr().out)[1]

    def fail(*_):
        raise UserError("The disk is full.")

    monkeypatch.setattr("lobule.training.network_learner.NetworkLearner.fit", fail)
    with pytest.raises(UserError):
        api.train(*TINY, **quick, name="unlucky")

    def rows_once_loaded(_):
        rows = chrome.execute_script(VISIBLE_CELLS)
        return len(rows) > 1 and all(row and "dice" in row for row in rows) and rows

    with mlflow_ui() as address:
        # Opening MLflow's assistant would make the server look for language models on this machine.
        chrome.execute_cdp_cmd("Network.enable", {})
        chrome.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*/mlflow/assistant/*"]})
        chrome.set_window_size(1920, 900)
        chrome.get(link.replace(LOCAL_ADDRESS, address))
        try:
            rows = WebDriverWait(chrome, 120).until(rows_once_loaded)
            run = chrome.find_element("xpath", "//a[contains(@href, '/runs/')][contains(., 'first')]")
            chrome.get(f"{run.get_attribute('href')}/artifacts/report.html")
            chrome.switch_to.frame(
                WebDriverWait(chrome, 60).until(lambda _: chrome.find_element("id", "html"))
            )
            WebDriverWait(chrome, 60).until(lambda _: chrome.find_element("link text", "Methods")).click()
            scrolled_to = chrome.execute_script(
                "return document.elementFromPoint(innerWidth / 2, 10).innerText"
            )
        finally:
            chrome.save_screenshot(study / "mlflow.png")
            chrome.get("about:blank")
            chrome.get_log("browser")

    assert scrolled_to == "Methods"
    # The folds stay folded away under their runs.
    failed, finished = rows
    assert [row["Run Name"].split()[-1] for row in rows] == ["unlucky", "first"]
    assert failed["error"].startswith("fold_0: The disk is full.")
    assert [finished[key] for key in ("model", "patients", "folds")] == ["imnet", "4", "2"]
    assert finished["Dataset"].startswith("ducts")
    for name in ("dice", "f1", "kappa", "auc"):
        assert float(finished[name]) == pytest.approx(metrics[name]["value"], abs=1e-3)
