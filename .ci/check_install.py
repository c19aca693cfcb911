"""Check that the Lanework in FOLDER/venv trains, writes a report and opens its pages, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urljoin

from playwright.sync_api import expect, sync_playwright

from lanework.workbench.bench.pages import chromium_path, running_server

# For each page, a text in each of its drawn parts. Open a network has the graph, and then its predicted timeline.
EXPECTED_TEXTS_BY_PATH = {
    "/": ["Recorded on"],
    "/sweeps": ["Predicted"],
    "/learn": ["Schematic"],
    "/caffe": ["parameters", "H200"],
}


def main(folder: Path) -> None:
    os.chdir(folder)
    os.environ["LANEWORK_HOME"] = str(folder / "home")
    for arguments in ("run lenet --steps 3 --out run.json", "report run.json --out run.html"):
        subprocess.run([folder / "venv/bin/lanework", *arguments.split()], check=True)
    with running_server({}, python=str(folder / "venv/bin/python")) as link, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium_path()).new_page()
        page.goto(link)
        for path, expected_texts in EXPECTED_TEXTS_BY_PATH.items():
            page.goto(urljoin(link, path))
            expect(page.locator(".lw:has([data-drawn])")).to_contain_text(expected_texts, timeout=60_000)
    print("The installed wheel trains, reports, and opens with its recorded runs.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
