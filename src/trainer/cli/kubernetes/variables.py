"""The variables of a Job's container. Keys come from Secrets, and never from the caller's own."""

import logging
import os
from typing import Any

from trainer.cli.kubernetes.paths import Paths
from trainer.settings.declare import flag
from trainer.settings.kubernetes import JobSettings
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings

_STORE_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_ENDPOINT = "AWS_ENDPOINT_URL"

log = logging.getLogger(__name__)


def literal(text: str) -> str:
    """Escape an argument or a value: Kubernetes would put a variable in the place of $(NAME)."""
    return text.replace("$", "$$")


def given_variables(job: Resolved[JobSettings], run: TrainSettings) -> list[dict[str, Any]]:
    """The entries of `env` for the hub's and wandb's keys, --env-from-secret and --env."""
    settings = job.settings
    sources = {name: _from_secret(*place) for name, place in settings.secret_variables.items()}
    sources |= {name: {"value": literal(text)} for name, text in settings.plain_variables.items()}
    usual = {"HF_TOKEN": _from_secret(settings.hf_secret, "token", optional=True)}
    if "wandb" in run.trackers:
        # The usual Secret may be missing: the key can come in a whole one, or wandb be offline.
        is_optional = not job.is_given("wandb_secret")
        usual["WANDB_API_KEY"] = _from_secret(settings.wandb_secret, "token", optional=is_optional)
    elif job.is_given("wandb_secret"):
        log.warning("--wandb-secret is ignored: it applies only with --report-to wandb.")
    for name, setting in (("HF_TOKEN", "hf_secret"), ("WANDB_API_KEY", "wandb_secret")):
        if name in usual and name in sources and job.is_given(setting):
            log.warning("%s is ignored: --env-from-secret sets %s.", flag(setting), name)
    return [{"name": name, **source} for name, source in (usual | sources).items()]


def warn_if_stores_are_out_of_reach(job: JobSettings, paths: Paths) -> None:
    if job.whole_secrets:  # which may hold anything
        return
    for scheme, prefix in _STORE_PREFIXES.items():
        has_keys = any(name.startswith(prefix) for name in job.secret_variables)
        needs_none = f"{prefix}SKIP_SIGNATURE" in job.plain_variables
        if paths.uses_store(scheme) and not (has_keys or needs_none or job.service_account):
            log.warning(
                "The pod gets no keys for %s://. Pass --env-from-secret with a Secret that holds "
                "them, or a --service-account that has access.",
                scheme,
            )
    is_passed_on = _ENDPOINT in (*job.secret_variables, *job.plain_variables)
    if paths.uses_store("s3") and os.environ.get(_ENDPOINT) and not is_passed_on:
        log.warning(
            "%s is set here but not in the pod, which will ask AWS. Pass --env %s=URL.",
            _ENDPOINT,
            _ENDPOINT,
        )


def _from_secret(secret: str, key: str, *, optional: bool = False) -> dict[str, Any]:
    reference = {"name": secret, "key": key, **({"optional": True} if optional else {})}
    return {"valueFrom": {"secretKeyRef": reference}}
