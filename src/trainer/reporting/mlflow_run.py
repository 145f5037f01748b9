"""One run on an MLflow server, which is found again by a tag."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from trainer.runs.manifest import Manifest

URI = "MLFLOW_TRACKING_URI"
_CURVE = "trainer.curve"
_IN_EVERY_STEP = "tokens"
_MOST_METRICS, _MOST_PARAMS, _LONGEST_VALUE = 1000, 100, 5000  # in one request
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED"}
_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"


class MlflowRun:
    def __init__(self, curve: str, name: str, run: Manifest) -> None:
        """Continue the run of that curve, or create it. `step` is the last one that it has."""
        if not os.environ.get(URI):  # or mlflow would make a database in the working directory
            raise ValueError(f"{URI} is not set.")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        uri = _without_login(os.environ[URI])
        from mlflow import MlflowClient

        self._client = MlflowClient(uri)
        with _few_retries():
            experiment = self._experiment()
            found = self._client.search_runs([experiment], f"tags.`{_CURVE}` = '{curve}'")
        tags = {_CURVE: curve, "trainer.pipeline": run.pipeline}
        own = found[0] if found else self._client.create_run(experiment, tags=tags, run_name=name)
        self._id = own.info.run_id
        self._client.update_run(self._id, "RUNNING")
        self._log_settings(run.settings, own.data.params, own.data.tags)
        history = self._client.get_metric_history(self._id, _IN_EVERY_STEP)
        self.step: int = max((metric.step for metric in history), default=0)
        self._waiting: list[Any] = []

    def add(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        if len(self._waiting) + len(values) > _MOST_METRICS:  # so that no step is half sent
            self.flush()
        now = int(time.time() * 1000)
        self._waiting += [
            Metric(re.sub(r"[^\w./ -]", "_", name), float(value), now, step)
            for name, value in values.items()
        ]
        self.step = step

    def flush(self) -> None:
        if self._waiting:
            self._client.log_batch(self._id, metrics=self._waiting, synchronous=True)
            self._waiting = []

    def end(self, status: str | None) -> None:
        self._client.set_terminated(self._id, _STATUSES.get(status or "", "FAILED"))

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "trainer"
        if self._client.get_experiment_by_name(name) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException as error:  # another run may just have made it
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def _log_settings(
        self, settings: Mapping[str, Any], logged: Mapping[str, str], tagged: Mapping[str, str]
    ) -> None:
        """Log the settings as parameters. Those cannot change, so a later value is a tag."""
        from mlflow.entities import Param, RunTag

        params, tags = [], []
        for name, value in settings.items():
            text = (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            if name not in logged:
                params.append(Param(name, text))
            elif text != tagged.get(f"now.{name}", logged[name]):
                tags.append(RunTag(f"now.{name}", text))
        for kind, items in (("params", params), ("tags", tags)):
            for start in range(0, len(items), _MOST_PARAMS):
                some = {kind: items[start : start + _MOST_PARAMS]}
                self._client.log_batch(self._id, synchronous=True, **some)


def without_credentials(message: str) -> str:
    """An error's message, less the password and the token that it may quote."""
    password = _login(os.environ.get(URI, ""))[1]
    given = (os.environ.get(f"MLFLOW_TRACKING_{name}") for name in ("PASSWORD", "TOKEN"))
    for secret in filter(None, (password, unquote(password), *given)):
        message = message.replace(secret, "***")
    return message


def _login(uri: str) -> tuple[str, str]:
    """The user and the password in a URI, as they are written there."""
    user, _, password = uri.partition("://")[2].rpartition("@")[0].partition(":")
    return user, password


def _without_login(uri: str) -> str:
    """Move a server's login from its URI, which mlflow's errors quote, to mlflow's variables."""
    scheme, (user, password) = uri.partition("://")[0], _login(uri)
    if scheme not in ("http", "https") or not (user or password):
        return uri
    os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(user)
    os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(password)
    return f"{scheme}://{uri.rpartition('@')[2]}"


@contextmanager
def _few_retries() -> Iterator[None]:
    """Find out soon that there is no server. One that has answered gets mlflow's usual minutes."""
    is_given = _RETRIES in os.environ
    os.environ.setdefault(_RETRIES, "1")
    yield
    if not is_given:
        del os.environ[_RETRIES]
