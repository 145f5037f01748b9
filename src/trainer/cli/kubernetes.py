"""`trainer k8s`: a pipeline's command as a Kubernetes Job."""

import logging
import math
import os
import re
from pathlib import PurePosixPath
from typing import Any

import yaml

from trainer.errors import EXIT_BAD_INPUT, EXIT_STOPPED, InputError
from trainer.host.image import DIGEST_VARIABLE, has_digest
from trainer.pipelines.registry import PIPELINES
from trainer.settings import values
from trainer.settings.declare import flag
from trainer.settings.kubernetes import JobSettings
from trainer.settings.layers import Resolved
from trainer.settings.scoring import METRICS, names_code
from trainer.settings.sources import SOURCES, is_local, paths_of
from trainer.settings.training import TrainSettings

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
# On the hub, or of a module.
_MAY_BE_NAMES = ("model", "base_model", "tokenizer", "model_factory")

Manifest = dict[str, Any]

log = logging.getLogger(__name__)


class _Dumper(yaml.SafeDumper):
    """A dumper that also quotes the names that only Kubernetes reads as a boolean or a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("[yn]$"), list("yn"))
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"\d[\da-fox]*$"), list("0123456789")
)


def render(job: JobSettings, resolved: Resolved[TrainSettings]) -> str:
    """The YAML of the Job, and of its Service if it has several nodes."""
    _check_flags(resolved)
    plan = _Job(job, resolved)
    manifests = [plan.service(), plan.job()] if resolved.settings.nodes > 1 else [plan.job()]
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=math.inf).rstrip()


class _Job:
    def __init__(self, job: JobSettings, resolved: Resolved[TrainSettings]) -> None:
        self._job, self._resolved, self._settings = job, resolved, resolved.settings
        self._name = job.name or f"trainer-{resolved.command}"
        self._gpus = _count_gpus(job, resolved)
        self._processes = self._gpus or self._settings.processes or 1
        self._settings.warn_if_ranks_idle(self._processes * self._settings.nodes)
        if "cpu-lowmem" in str(job.image) and self._settings.compile:
            raise InputError("--compile needs a compiler, which cpu-lowmem lacks.", "Leave it out.")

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
            {
                "action": "Ignore",
                "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
            },
            _on_exit(EXIT_STOPPED, "Ignore"),
            _on_exit(EXIT_BAD_INPUT, "FailJob"),
        ]
        spec = {
            **(indexed if nodes > 1 else {}),
            "backoffLimit": self._job.retries * nodes,  # one failure ends every node's pod
            "podReplacementPolicy": "Failed",  # or the next pod would find the run still live
            "podFailurePolicy": {"rules": rules},
            "template": {"metadata": {"labels": self._labels()}, "spec": self._pod()},
        }
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": self._metadata(), "spec": spec}

    def _metadata(self) -> Manifest:
        namespace = {"namespace": self._job.namespace} if self._job.namespace else {}
        return {"name": self._name, **namespace, "labels": self._labels()}

    def _labels(self) -> Manifest:
        return {"app.kubernetes.io/name": "trainer", "app.kubernetes.io/instance": self._name}

    def _pod(self) -> Manifest:
        volumes = self._volumes()
        return {
            "restartPolicy": "Never",
            **({"subdomain": self._name} if self._settings.nodes > 1 else {}),
            "terminationGracePeriodSeconds": math.ceil(self._job.grace_period),
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            "securityContext": {
                "runAsNonRoot": True,
                **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER),
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            **({"tolerations": [{"key": _GPU, "operator": "Exists"}]} if self._gpus else {}),
            "containers": [self._container(list(volumes))],
            "volumes": [{"name": _volume_name(path), **source} for path, source in volumes.items()],
        }

    def _container(self, mounts: list[str]) -> Manifest:
        job, gpus = self._job, self._gpus
        planned = 0 if gpus else (self._settings.memory_limit or 0) * self._processes
        if job.memory and job.memory < planned:
            raise InputError("--memory-limit for each process adds up to more than --memory.")
        usual = max(planned, (16 * gpus or max(4, 2 * self._processes)) << 30)
        mebibytes = math.ceil((job.memory or usual) / 2**20)
        threads = (self._settings.threads or 1) * self._processes
        resources = {
            "cpu": job.cpus or max(threads, 4 * gpus or 2),
            "memory": f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi",
            **({_GPU: gpus} if gpus else {}),
        }
        token = {"name": job.hf_secret, "key": "token", "optional": True}
        variables: list[Manifest] = [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token}}]
        if not gpus:  # a CUDA image would see those of the node, which belong to others
            variables.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
        if has_digest(str(job.image)):  # a container cannot find it out, and its run records it
            variables.append({"name": DIGEST_VARIABLE, "value": job.image})
        return {
            "name": _CONTAINER,
            "image": job.image,
            # Kubernetes would put a variable in the place of $(NAME).
            "args": [argument.replace("$", "$$") for argument in self._arguments()],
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
        if self._gpus > 1 or (self._gpus and settings.nodes > 1):
            given.setdefault("processes", str(self._gpus))
        if settings.nodes > 1:
            given["master_addr"] = f"{self._name}-0.{self._name}"
        return [resolved.command, *(f"{flag(name)}={text}" for name, text in given.items())]

    def _volumes(self) -> dict[str, Manifest]:
        def claim(name: str) -> Manifest:
            return {"persistentVolumeClaim": {"claimName": name}}

        job, paths = self._job, [path for _, path in _paths(self._resolved)]
        reads_data = self._resolved.sources["data"] == "default"
        reads_data |= any(path.is_relative_to("/data") for path in paths)
        return {
            **({"/data": claim(job.data_claim)} if reads_data else {}),
            "/output": claim(job.output_claim or f"{self._name}-output"),
            "/cache": claim(job.cache_claim) if job.cache_claim else {"emptyDir": {}},
            "/tmp": {"emptyDir": {}},
            **({"/dev/shm": {"emptyDir": {"medium": "Memory"}}} if self._gpus else {}),
        }


def _volume_name(path: str) -> str:
    return PurePosixPath(path).name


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


def _paths(resolved: Resolved[TrainSettings]) -> list[tuple[str, PurePosixPath]]:
    """The given settings that name files, each with a path as the pod will see it."""
    settings, given, texts = resolved.settings, resolved.settings.as_dict(), []
    for name, declared in settings.declarations().items():
        if name == "config" or not resolved.is_given(name):
            continue
        if declared.parser is SOURCES and not isinstance(given[name], str):
            texts += [(name, path) for path in paths_of(given[name])]
        if declared.parser is METRICS:
            texts += [(name, spec) for spec in given[name] if names_code(spec) and ".py:" in spec]
        is_path = declared.parser in (values.PATH, values.SWITCH_OR_PATH, SOURCES)
        if (is_path or name in _MAY_BE_NAMES) and isinstance(given[name], str):
            text = resolved.texts[name]
            texts.append((name, given[name] if text.startswith("[") else text))
    paths = []
    for name, text in texts:
        is_file = text.startswith(("/", ".", "~")) or ".py:" in text or os.path.exists(text)
        if is_local(text) and (is_file or name not in _MAY_BE_NAMES):
            paths.append((name, PurePosixPath(os.path.normpath(text))))
    return paths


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
    paths = _paths(resolved)
    if isinstance(settings.extend, str) and not resolved.is_given("out"):
        paths.append(("out", PurePosixPath(os.path.normpath(settings.extend))))
    if ("data", dict(paths).get("out", PurePosixPath("/output"))) in paths:
        raise InputError("--data is the folder that the run writes to.", "Give one in /data.")
    for name, path in paths:
        if name == "out" and not path.is_relative_to("/output"):
            raise InputError(f"--out {path} would go with the pod.", "Put it in /output.")
        if not path.is_absolute():
            raise InputError(
                f"{flag(name)} {path} is not a path in the pod.",
                "Copy it to the data volume, and give it as /data/...",
            )
        if not any(map(path.is_relative_to, ("/data", "/output", "/cache", "/opt/trainer"))):
            log.warning("%s %s is on none of the Job's volumes.", flag(name), path)
