"""Real JupyterLab, with nothing of the user's and no reason to call out."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager

import psutil

from tests.support.waiting import wait_patiently

_QUIET = (
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


def private_environment(home):
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    return {name: str(home / name.lower()) for name in folders}


def notebook_of(cells):
    import nbformat  # it takes seconds to import, which collecting the tests should not

    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(cell) for cell in cells], metadata={"kernelspec": kernel}
    )


@contextmanager
def jupyterlab(home, notebook):
    """Yields the address at which the notebook opens."""
    environment, token = private_environment(home), secrets.token_hex()
    for name, settings in _SETTINGS.items():
        path = home / "jupyter_config_dir/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(settings))
    (home / "test.ipynb").write_text(json.dumps(notebook))
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    with (home / "lab.log").open("w") as log:
        process = subprocess.Popen(
            [*command, "--ip=127.0.0.1", "--port=0", *_QUIET],
            cwd=home,
            env={**os.environ, **environment, "JUPYTER_TOKEN": token},
            stdout=log,
            stderr=log,
        )

    def ports():
        assert process.poll() is None, (home / "lab.log").read_text()
        sockets = psutil.Process(process.pid).net_connections()
        return [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]

    try:
        yield f"http://127.0.0.1:{wait_patiently(ports)[0]}/doc/tree/test.ipynb?token={token}"
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()


def command(page, name, **arguments):
    page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])


def wait_for_kernel(page):
    page.wait_for_function(
        "globalThis.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def run_cell(page, place, source=None):
    page.evaluate(
        """([place, source]) => {
            const notebook = jupyterapp.shell.currentWidget.content
            notebook.activeCellIndex = place
            if (source) notebook.activeCell.model.sharedModel.setSource(source)
        }""",
        [place, source],
    )
    command(page, "notebook:run-cell")
