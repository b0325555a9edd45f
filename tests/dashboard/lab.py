"""A real notebook in the system's Chromium, with nothing that reaches beyond loopback.

The front end is JupyterLab where that is installed. Colab's packages hold Notebook 6 instead.
"""

import contextlib
import importlib.util
import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
import psutil
from playwright.sync_api import expect, sync_playwright

from tests import outside

PATIENCE_SECONDS = 120

_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
_QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class JupyterLab:
    """A page that shows one notebook."""

    command = (
        "jupyterlab",
        "--expose-app-in-browser",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    )
    path = "lab/tree"
    themes = ("Dark", "Light")

    def __init__(self, page):
        self.page = page
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext"
            "?.session?.kernel?.connectionStatus === 'connected'"
        )
        page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    def run_cell(self, index):
        """Run a cell, and return its output once it has finished."""
        self.page.evaluate(
            """async index => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = index;
                await jupyterapp.commands.execute('notebook:run-cell');
            }""",
            index,
        )
        return self.page.locator(".jp-Cell").nth(index).locator(".jp-OutputArea")

    def use_theme(self, theme):
        page, name = self.page, f"JupyterLab {theme}"
        page.evaluate(
            "theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", name
        )
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", name)
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)


class Notebook6:
    """The same in the classic front end."""

    command = ("notebook", "--NotebookApp.show_banner=False")
    path = "notebooks"
    themes = ("Light",)

    def __init__(self, page):
        self.page = page
        page.wait_for_function(
            "window.Jupyter?.notebook?.kernel?.info_reply.status"
            " && Jupyter.notebook.kernel.widget_manager"
        )

    def run_cell(self, index):
        self.page.evaluate(
            """index => new Promise(resolve => {
                const cell = Jupyter.notebook.get_cell(index);
                Jupyter.notebook.events.one('finished_execute.CodeCell', () => resolve());
                cell.execute();
            })""",
            index,
        )
        return self.page.locator(".code_cell").nth(index).locator(".output_wrapper > .output")

    def use_theme(self, theme):
        assert theme == "Light"


FrontEnd = JupyterLab if importlib.util.find_spec("jupyterlab") else Notebook6


@contextlib.contextmanager
def _server(folder, environment):
    for name, values in _SETTINGS.items():
        path = folder / "settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex(16)
    places = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    variables = {name: str(folder / place) for name, place in places.items()}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--notebook-dir={folder}"]
    log = folder / "lab.log"
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, "-m", *FrontEnd.command, *options, "--port=0"],
            env={**os.environ, **environment, **variables, "JUPYTER_TOKEN": token},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (ports := _listening(process)):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{ports[0]}/{FrontEnd.path}/test.ipynb?token={token}"
    finally:
        family = [process]
        with contextlib.suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
            process.terminate()
        for survivor in psutil.wait_procs(family, timeout=20)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                survivor.kill()


def _listening(process):
    sockets = process.connections() if psutil.version_info < (6,) else process.net_connections()
    return [each.laddr.port for each in sockets if each.status == "LISTEN"]


@contextlib.contextmanager
def notebook(folder, environment, cells, **page_options):
    """A front end on a notebook of those cells, whose kernel has that environment."""
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in cells])
    document.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(document, folder / "test.ipynb")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with _server(folder, environment) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=outside.program("chromium"), args=_QUIET_CHROMIUM
        )
        with contextlib.closing(browser):
            page = browser.new_page(**{"viewport": {"width": 1280, "height": 1500}, **page_options})
            page.set_default_timeout(PATIENCE_SECONDS * 1000)
            page.goto(url)
            yield FrontEnd(page)
