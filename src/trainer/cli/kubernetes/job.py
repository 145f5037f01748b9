"""The manifests of a Job and its Service."""

import math
import re
from pathlib import PurePosixPath
from typing import Any

import yaml

from trainer.cli.kubernetes import disk
from trainer.cli.kubernetes.paths import Paths
from trainer.cli.kubernetes.variables import (
    given_variables,
    literal,
    warn_if_stores_are_out_of_reach,
)
from trainer.errors import EXIT_BAD_INPUT, EXIT_STOPPED, InputError
from trainer.host.image import DIGEST_VARIABLE, has_digest
from trainer.pipelines.registry import PIPELINES
from trainer.settings.declare import flag
from trainer.settings.kubernetes import JobSettings
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings
from trainer.storage.ephemeral import LIMIT_VARIABLE, limit_as_text

_USER = 10001
_CONTAINER = "trainer"
_GPU = "nvidia.com/gpu"
_REFUSED = {
    "overwrite": "each retry would delete the work before it",
    "dry_run": "it trains nothing",
    "eval_only": "it trains nothing",
    "list": "it trains nothing",
    "pagefile_info": "it trains nothing",
    "node_rank": "the Job numbers its nodes",
    "master_addr": "the Job's Service gives it",
}

Manifest = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    """A dumper that also quotes the names that only Kubernetes reads as a boolean or a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("[ynYN]$"), list("ynYN"))
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"(?i)[\da-fox_.+-]+$"), list("0123456789+-.")
)


def render(job: Resolved[JobSettings], resolved: Resolved[TrainSettings]) -> str:
    """The YAML of the Job, and of its Service if it has several nodes."""
    _check_flags(resolved)
    plan = _Job(job, resolved)
    manifests = [plan.service(), plan.job()] if resolved.settings.nodes > 1 else [plan.job()]
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=math.inf).rstrip()


class _Job:
    def __init__(self, given: Resolved[JobSettings], resolved: Resolved[TrainSettings]) -> None:
        job = given.settings
        self._paths = Paths(resolved)
        self._paths.check()
        self._job, self._resolved, self._settings = job, resolved, resolved.settings
        self._name = job.name or f"trainer-{resolved.command}"
        self._gpus = _count_gpus(job, resolved)
        self._processes = self._gpus or self._settings.processes or 1
        self._settings.warn_if_ranks_idle(self._processes * self._settings.nodes)
        if "cpu-lowmem" in str(job.image) and self._settings.compile:
            raise InputError("--compile needs a compiler, which cpu-lowmem lacks.", "Leave it out.")
        self._claims = self._paths.claims(given, self._name)
        self._variables = given_variables(given, self._settings)
        warn_if_stores_are_out_of_reach(job, self._paths)

    def service(self) -> Manifest:
        """A headless Service, which gives each pod a name in DNS even before it is ready."""
        spec = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": self._labels(),
            "ports": [{"name": "rendezvous", "port": self._settings.master_port}],
        }
        return {"apiVersion": "v1", "kind": "Service", "metadata": self._metadata(), "spec": spec}

    def job(self) -> Manifest:
        nodes = self._settings.nodes
        indexed = {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        }
        rules = [
            # First, since a pod that fills its node's disk exits 2 and has DisruptionTarget too.
            _on_exit(EXIT_BAD_INPUT, "FailJob"),
            {
                "action": "Ignore",
                "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
            },
            _on_exit(EXIT_STOPPED, "Ignore"),
        ]
        metadata, pod_labels = self._metadata(), self._labels()
        if self._job.queue:
            metadata["labels"]["kueue.x-k8s.io/queue-name"] = self._job.queue
        if self._job.service_account and self._paths.uses_store("az"):
            pod_labels["azure.workload.identity/use"] = "true"
        spec = {
            **({"suspend": True} if self._job.queue else {}),  # until Kueue admits it
            **(indexed if nodes > 1 else {}),
            "backoffLimit": self._job.retries * nodes,  # one failure ends every node's pod
            "podReplacementPolicy": "Failed",  # or the next pod would find the run still live
            "podFailurePolicy": {"rules": rules},
            "template": {"metadata": {"labels": pod_labels}, "spec": self._pod()},
        }
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}

    def _metadata(self) -> Manifest:
        namespace = {"namespace": self._job.namespace} if self._job.namespace else {}
        return {"name": self._name, **namespace, "labels": self._labels()}

    def _labels(self) -> Manifest:
        return {"app.kubernetes.io/name": "trainer", "app.kubernetes.io/instance": self._name}

    def _pod(self) -> Manifest:
        job, volumes = self._job, self._volumes()
        if_given = {
            "serviceAccountName": job.service_account,
            "imagePullSecrets": [{"name": name} for name in job.image_pull_secret or ()],
            "runtimeClassName": job.runtime_class,
            "nodeSelector": job.node_labels,
            "tolerations": self._tolerations(),
        }
        return {
            "restartPolicy": "Never",
            **({"subdomain": self._name} if self._settings.nodes > 1 else {}),
            "terminationGracePeriodSeconds": math.ceil(self._job.grace_period),
            "enableServiceLinks": False,
            # This is the API server's token. Workload identity brings its own.
            "automountServiceAccountToken": False,
            "securityContext": {
                "runAsNonRoot": True,
                **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER),
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            **{field: value for field, value in if_given.items() if value},
            "containers": [self._container(list(volumes))],
            "volumes": [{"name": _volume_name(path), **source} for path, source in volumes.items()],
        }

    def _tolerations(self) -> list[Manifest]:
        taints = [*([_GPU] if self._gpus else []), *(self._job.toleration or ())]
        return [_toleration(taint) for taint in dict.fromkeys(taints)]

    def _ephemeral_storage(self) -> int:
        if self._job.ephemeral_storage:
            return self._job.ephemeral_storage
        if "/cache" in self._claims:
            return disk.WITHOUT_CACHE
        return disk.with_cache(self._resolved, self._paths)

    def _container(self, mounts: list[str]) -> Manifest:
        job, gpus = self._job, self._gpus
        planned = 0 if gpus else (self._settings.memory_limit or 0) * self._processes
        if job.memory and job.memory < planned:
            raise InputError("--memory-limit for each process adds up to more than --memory.")
        usual = max(planned, (16 * gpus or max(4, 2 * self._processes)) << 30)
        storage = self._ephemeral_storage()
        threads = (self._settings.threads or 1) * self._processes
        resources = {
            "cpu": job.cpus or max(threads, 4 * gpus or 2),
            "memory": _quantity(job.memory or usual),
            # With only a request, a pod could fill its node, and that eviction uses no retry.
            "ephemeral-storage": _quantity(storage),
            **({_GPU: gpus} if gpus else {}),
        }
        on_node = [path for path in ("/cache", "/tmp") if path not in self._claims]
        variables = [
            *self._variables,
            {"name": LIMIT_VARIABLE, "value": limit_as_text(storage, on_node)},
        ]
        secrets = [{"secretRef": {"name": name}} for name in job.whole_secrets]
        if not gpus:  # a CUDA image would see those of the node, which belong to others
            variables.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
        if has_digest(str(job.image)):  # a container cannot find it out, and its run records it
            variables.append({"name": DIGEST_VARIABLE, "value": job.image})
        return {
            "name": _CONTAINER,
            "image": job.image,
            "args": [literal(argument) for argument in self._arguments()],
            **({"envFrom": secrets} if secrets else {}),
            "env": variables,
            "resources": {"requests": dict(resources), "limits": dict(resources)},
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": _volume_name(path), "mountPath": path}
                | ({"readOnly": True} if path == "/data" else {})
                for path in mounts
            ],
        }

    def _arguments(self) -> list[str]:
        """The pod's arguments. They include --config's and the variables', as it has neither."""
        resolved, settings = self._resolved, self._settings
        given = {name: text for name, text in resolved.texts.items() if resolved.is_given(name)}
        given.pop("config", None)
        if self._gpus > 1 and "batch_size" in resolved.written and "processes" not in given:
            raise InputError(
                f"{resolved.written['batch_size']} needs the number of processes.",
                f"Add --processes {self._gpus}.",
            )
        if self._gpus > 1 or (self._gpus and settings.nodes > 1):
            given.setdefault("processes", str(self._gpus))
        if settings.nodes > 1:
            given["master_addr"] = f"{self._name}-0.{self._name}"
        return [resolved.command, *(f"{flag(name)}={text}" for name, text in given.items())]

    def _volumes(self) -> dict[str, Manifest]:
        claims = {
            path: {"persistentVolumeClaim": {"claimName": name}}
            for path, name in self._claims.items()
        }
        return {
            **claims,
            "/cache": claims.get("/cache", {"emptyDir": {}}),
            "/tmp": {"emptyDir": {}},
            **({"/dev/shm": {"emptyDir": {"medium": "Memory"}}} if self._gpus else {}),
        }


def _volume_name(path: str) -> str:
    return PurePosixPath(path).name


def _quantity(size: int) -> str:
    mebibytes = math.ceil(size / 2**20)
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"


def _toleration(taint: str) -> Manifest:
    """The toleration of KEY[=VALUE][:EFFECT], as `kubectl taint` writes a taint."""
    rest, _, effect = taint.partition(":")
    key, has_value, value = rest.partition("=")
    match = {"operator": "Equal", "value": value} if has_value else {"operator": "Exists"}
    return {"key": key, **match, **({"effect": effect} if effect else {})}


def _on_exit(status: int, action: str) -> Manifest:
    codes = {"containerName": _CONTAINER, "operator": "In", "values": [status]}
    return {"action": action, "onExitCodes": codes}


def _count_gpus(job: JobSettings, resolved: Resolved[TrainSettings]) -> int:
    settings, image = resolved.settings, str(job.image)
    is_on_cpu = resolved.is_given("device") and settings.device == "cpu"
    needs_one = "cuda" in image.rpartition("/")[2] or (
        resolved.is_given("device") and settings.device == "cuda"
    )
    gpus = int(needs_one and not is_on_cpu) if job.gpus is None else job.gpus
    if gpus and (is_on_cpu or "cpu-lowmem" in image):
        raise InputError(
            "This Job would hold a GPU and not use it.", "Choose a CUDA image and device."
        )
    if needs_one and not (gpus or is_on_cpu):
        raise InputError(f"{image} needs a GPU here.", "Raise --gpus, or pass --device cpu.")
    if gpus and resolved.is_asked("processes") and settings.processes != gpus:
        raise InputError("--processes and --gpus disagree.", "Leave out --processes.")
    return gpus


def _check_flags(resolved: Resolved[TrainSettings]) -> None:
    settings, given = resolved.settings, resolved.settings.as_dict()
    for name, why in _REFUSED.items():
        if given.get(name, False) is not False and resolved.is_given(name):
            raise InputError(f"{flag(name)} does not go in a Job: {why}.", "Leave it out.")
    if settings.resume is True:
        raise InputError(
            "Bare --resume does not go in a Job: it would fail the first start.",
            "Leave it out. A retry continues by itself.",
        )
    starts = map(given.get, ("model", "model_factory", "resume", "extend"))
    if PIPELINES[resolved.command].starts_from_a_model and not any(starts):
        raise InputError("There is no model to train further.", "Give --model.")
