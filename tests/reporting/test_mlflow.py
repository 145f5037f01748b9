"""--report-to mlflow, tested against a real server on the loopback address."""

import base64
import http.server
import os
import signal
import subprocess
import threading

import httpx2
import pytest
from helpers import (
    TINY,
    flags,
    free_port,
    lines,
    logged_steps,
    manifest,
    missing,
    spawn,
    wait_for,
)

from trainer.reporting import trackers

pytestmark = pytest.mark.cluster
PASSWORD = "s3cr%40t-word"


class Server:
    def __init__(self, url):
        self.url = url

    def is_up(self):
        try:
            return httpx2.get(f"{self.url}/health").is_success
        except httpx2.TransportError:
            return False

    def get(self, path, **params):
        return httpx2.get(f"{self.url}/api/2.0/mlflow/{path}", params=params).json()

    def runs(self):
        """The runs of this test's experiment, oldest first."""
        name = os.environ["MLFLOW_EXPERIMENT_NAME"]
        found = self.get("experiments/get-by-name", experiment_name=name)["experiment"]
        asked = {"experiment_ids": [found["experiment_id"]]}
        return httpx2.post(f"{self.url}/api/2.0/mlflow/runs/search", json=asked).json()["runs"][
            ::-1
        ]

    def curve(self, run, name="loss"):
        found = self.get(
            "metrics/get-history", run_id=run["info"]["run_id"], metric_key=name, max_results=10000
        )
        return sorted((metric["step"], metric["value"]) for metric in found["metrics"])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    if not (command := os.environ.get("TEST_MLFLOW")):
        missing("needs an MLflow server: set TEST_MLFLOW to the `mlflow` of a full installation")
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", "--no-serve-artifacts"]
    options += [f"--backend-store-uri=sqlite:///{folder}/db", f"--default-artifact-root={folder}"]
    quiet = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), **quiet}
    with subprocess.Popen(
        [command, "server", *options], cwd=folder, env=variables, start_new_session=True
    ) as process:
        try:
            server = Server(f"http://127.0.0.1:{port}")
            wait_for(server.is_up, process, 180)
            yield server
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(autouse=True)
def own_variables(monkeypatch, request):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "DATABRICKS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    monkeypatch.setattr(trackers, "_SECONDS_TO_STOP", 100)


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", running.url)
    return running


def logged(run, name="loss"):
    steps = lines(run / "metrics.jsonl")
    return [(line["step"], line[name]) for line in steps if line[name] is not None]


def as_map(pairs):
    return {pair["key"]: pair["value"] for pair in pairs}


def test_one_run_across_a_stop_and_a_kill_and_a_new_one_for_steps_that_come_again(
    gpt, data, out, after_step, server
):
    settings = {"max_steps": 300, "save_interval": 200, "eval_interval": 50, "report_to": "mlflow"}
    gpt(**settings, stop=after_step(9), status=75)
    assert [run["info"]["status"] for run in server.runs()] == ["KILLED"]
    with spawn("gpt", *flags(**TINY | settings, data=data, out=out)) as process:
        try:
            wait_for(lambda: logged_steps(out) > 20, process)
        finally:
            process.kill()
    assert "Reporting" not in gpt(**settings, keep_checkpoints=5).err
    (run,) = server.runs()
    assert (run["info"]["status"], run["info"]["run_name"]) == ("FINISHED", "out")
    assert server.curve(run) == (first := logged(out))
    assert server.curve(run, "val_loss") == logged(out, "val_loss")
    assert as_map(run["data"]["params"])["max_steps"] == "300"
    assert as_map(run["data"]["tags"])["now.keep_checkpoints"] == "5"

    earlier = out / "checkpoints/step-00000200"
    gpt(**settings | {"max_steps": 205}, resume=earlier, learning_rate=0.1)
    assert [server.curve(run) for run in server.runs()] == [first, logged(out)]


def test_a_stored_run_continues_its_run_from_another_machine(
    gpt, store, new_machine, after_step, server
):
    gpt(out=store.url, report_to="mlflow", stop=after_step(5), status=75)
    new_machine()
    gpt(out=store.url, report_to="mlflow")
    (run,) = server.runs()
    assert [step for step, _ in server.curve(run)] == list(range(1, 13))


def test_no_server_harms_no_run_and_a_login_is_sent_but_never_shown(gpt, out, monkeypatch):
    assert "MLFLOW_TRACKING_URI is not set" in gpt(report_to="mlflow").err
    logins = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(base64.b64decode(self.headers["Authorization"].split()[1]).decode())
            self.send_error(401, f"Refused {logins[-1]}")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as refusing:
        threading.Thread(target=refusing.serve_forever, daemon=True).start()
        for port in (refusing.server_port, free_port()):
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:{PASSWORD}@127.0.0.1:{port}")
            result = gpt("--overwrite", report_to="mlflow")
            assert "Reporting to mlflow has ended" in result.err and "in time" not in result.err
            assert manifest(out)["status"] == "finished"
            written = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
            assert not any(b"t-word" in own for own in (*written, result.err.encode()))
        refusing.shutdown()
    assert set(logins) == {"ada:s3cr@t-word"}
