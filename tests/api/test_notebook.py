"""The example notebook, and an interrupt, in a real kernel."""

import json
import os
import signal
import threading
from types import SimpleNamespace

import nbformat
import pytest
from helpers import ROOT, TINY, logged_steps, manifest, wait_for
from nbclient import NotebookClient

pytestmark = pytest.mark.readme


def client_of(notebook, folder, **options):
    resources = {"metadata": {"path": str(folder)}}
    return NotebookClient(notebook, timeout=900, resources=resources, **options)


def test_the_notebook_runs_and_its_model_learns(trainer, tmp_path):
    checks = trainer("doctor", "--json", "--out", tmp_path).json["checks"]
    if not any(check["facts"].get("reachable") for check in checks):
        pytest.skip("needs the hub")
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", 4)
    client_of(notebook, tmp_path).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    steps = manifest(tmp_path / "runs/tickets")["step"]
    assert sum(f'<progress value="{steps}" max="{steps}">' in page for page in pages) == 1
    assert any("&lt;polyline" in page for page in pages)
    score = manifest(tmp_path / "runs/tickets")["result"]["metrics"]["right_team"]
    assert score["value"] > score["initial"] + 0.5
    assert (tmp_path / "tickets.gguf").is_file()


def test_interrupting_the_kernel_saves_the_run(data, out, tmp_path):
    settings = TINY | {"max_steps": 10**6, "save_interval": 10**6, "data": data, "out": out}
    call = f"import trainer\ntrainer.train('gpt', **{json.dumps(settings, default=str)})"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(call)])
    client = client_of(notebook, tmp_path, allow_errors=True)

    def interrupt():
        wait_for(lambda: logged_steps(out) > 2, SimpleNamespace(poll=lambda: None))
        os.killpg(client.km.provisioner.pgid, signal.SIGINT)  # as Jupyter does

    threading.Thread(target=interrupt, daemon=True).start()
    client.execute()
    assert notebook.cells[0].outputs[-1]["ename"] == "KeyboardInterrupt"
    assert manifest(out)["checkpoint_step"] == manifest(out)["step"] > 2
