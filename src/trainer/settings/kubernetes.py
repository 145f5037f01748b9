"""The settings of `trainer k8s`, besides those of the pipeline."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from trainer.errors import InputError
from trainer.settings import values as v
from trainer.settings.declare import Kind, Settings, setting
from trainer.settings.secrets import names_a_secret


def _matching(pattern: str, placeholder: str, expected: str) -> v.Parser:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(expected)
        return text

    return v.Parser(placeholder, parse)


def _each_matching(pattern: str, placeholder: str, expected: str) -> v.Parser:
    """For a flag that may repeat, or hold several values between commas."""
    one = _matching(pattern, placeholder, expected)
    return v.Parser(
        placeholder,
        lambda text: tuple(dict.fromkeys(map(one.parse, v.split_texts(text)))),
        nests="texts",
    )


def _whole_texts(text: str) -> tuple[str, ...]:
    """The texts of a flag that may repeat, and whose values may hold commas."""
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(text), list):
            return tuple(dict.fromkeys(map(str, items)))
    return (text,)


# A Job's pods add their index and a suffix to its name, and 63 characters are allowed in all.
_JOB = _matching(
    r"[a-z]([a-z0-9-]{0,50}[a-z0-9])?",
    "NAME",
    "up to 52 small letters, digits and dashes, starting with a letter",
)
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAMESPACE = _matching(_LABEL, "NAME", "up to 63 small letters, digits and dashes")
_DOMAIN = rf"(?![a-z0-9.-]{{254}}){_LABEL}(\.{_LABEL})*"
_OBJECT = _matching(_DOMAIN, "NAME", "small letters, digits, dashes and dots")
# A queue's name is the value of a label, too.
_QUEUE = _matching(
    rf"(?=.{{1,63}}$){_DOMAIN}", "NAME", "up to 63 small letters, digits, dashes and dots"
)
_IMAGE = _matching(r"\w[\w.:/@-]*", "IMAGE", "an image, such as trainer:cuda-consumer")
_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"({_DOMAIN}/)?{_WORD}"  # of a label or a taint
_PULL_SECRETS = _each_matching(_DOMAIN, "NAME", "names of small letters, digits, dashes and dots")
_SELECTORS = _each_matching(
    rf"{_KEY}=({_WORD})?", "KEY=VALUE", "a node's label, such as kubernetes.io/arch=amd64"
)
_TOLERATIONS = _each_matching(
    rf"{_KEY}(=({_WORD})?)?(:(NoSchedule|PreferNoSchedule|NoExecute))?",
    "KEY[=VALUE][:EFFECT]",
    "a taint, such as spot or spot=true:NoSchedule, with no effect or NoSchedule, "
    "PreferNoSchedule or NoExecute",
)

# These two are checked later, since a parser's error quotes its text, which may hold a key.
_SECRETS = v.Parser(
    "[NAME=]SECRET[:KEY]", lambda text: tuple(dict.fromkeys(v.split_texts(text))), nests="texts"
)
_ASSIGNMENTS = v.Parser("NAME=VALUE", _whole_texts, nests="tree")
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_FROM_SECRET = rf"{_DOMAIN}|{_VARIABLE}={_DOMAIN}(:(?!\.\.|\.$)[A-Za-z0-9_.-]{{1,253}})?"
_PASSWORD_IN_URL = re.compile(r"://[^/@\s]*:[^/@\s]+@")
_SET_BY_THE_JOB = ("NVIDIA_VISIBLE_DEVICES", "JOB_COMPLETION_INDEX")


@dataclass(frozen=True, kw_only=True)
class JobSettings(Settings):
    image: str | None = setting(None, _IMAGE, Kind.FREE, "The image, as the cluster can pull it.")
    name: str | None = setting(
        None, _JOB, Kind.FREE, "The Job's name; by default trainer-PIPELINE."
    )
    namespace: str | None = setting(
        None, _NAMESPACE, Kind.FREE, "The namespace; by default kubectl's own."
    )
    gpus: int | None = setting(
        None, v.integer(0, 1024), Kind.FREE, "GPUs for each node; by default 1 in a CUDA image."
    )
    cpus: int | None = setting(
        None,
        v.integer(1, 1024),
        Kind.FREE,
        "CPUs for each node; by default 2, 4 for each GPU, or the threads.",
    )
    memory: int | None = setting(
        None,
        v.SIZE,
        Kind.FREE,
        "RAM for each node; by default 4GiB, 16GiB for each GPU, or what --memory-limit needs.",
    )
    ephemeral_storage: int | None = setting(
        None,
        v.SIZE,
        Kind.FREE,
        "The node's disk for /cache and /tmp, as request and limit; by default 10GiB, plus the "
        "model and the checkpoints that go there.",
    )
    data_claim: str = setting(
        "trainer-data", _OBJECT, Kind.FREE, "The volume claim (PVC) for /data."
    )
    output_claim: str | None = setting(
        None,
        _OBJECT,
        Kind.FREE,
        "The volume claim for /output; by default NAME-output, or none if --out is in a store.",
    )
    cache_claim: str | None = setting(
        None, _OBJECT, Kind.FREE, "A volume claim for /cache, so that a retry downloads nothing."
    )
    hf_secret: str = setting(
        "huggingface", _OBJECT, Kind.FREE, "The Secret whose key `token` is HF_TOKEN, if it exists."
    )
    wandb_secret: str = setting(
        "wandb",
        _OBJECT,
        Kind.FREE,
        "With --report-to wandb: the Secret whose key `token` is WANDB_API_KEY.",
    )
    env_from_secret: tuple[str, ...] | None = setting(
        None,
        _SECRETS,
        Kind.FREE,
        "Variables from a Secret: SECRET for all its keys, or NAME=SECRET:KEY for one, where KEY "
        "is NAME by default. It may repeat.",
    )
    env: tuple[str, ...] | None = setting(
        None,
        _ASSIGNMENTS,
        Kind.FREE,
        "A variable that is not secret, such as AWS_REGION=eu-west-1. It may repeat.",
    )
    service_account: str | None = setting(
        None, _OBJECT, Kind.FREE, "The pod's service account, as for workload identity."
    )
    image_pull_secret: tuple[str, ...] | None = setting(
        None, _PULL_SECRETS, Kind.FREE, "A Secret for the image's registry. It may repeat."
    )
    runtime_class: str | None = setting(
        None, _OBJECT, Kind.FREE, "The pod's RuntimeClass, such as nvidia."
    )
    node_selector: tuple[str, ...] | None = setting(
        None, _SELECTORS, Kind.FREE, "A label that the nodes must have. It may repeat."
    )
    toleration: tuple[str, ...] | None = setting(
        None,
        _TOLERATIONS,
        Kind.FREE,
        "A taint to tolerate; with no VALUE or EFFECT, any. It may repeat.",
    )
    queue: str | None = setting(
        None, _QUEUE, Kind.FREE, "The Kueue LocalQueue in which the Job waits to be admitted."
    )
    grace_period: float = setting(
        300.0, v.DURATION, Kind.FREE, "Time to save a checkpoint when the pod is stopped."
    )
    retries: int = setting(
        3, v.integer(0, 1000), Kind.FREE, "Retries after exit status 1 or a kill."
    )

    @property
    def node_labels(self) -> dict[str, str]:
        return dict(_pairs(self.node_selector))

    @property
    def plain_variables(self) -> dict[str, str]:
        return dict(_pairs(self.env))

    @property
    def secret_variables(self) -> dict[str, tuple[str, str]]:
        """The Secret and the key of each variable that is named."""
        places = {name: place.partition(":") for name, place in _pairs(self.env_from_secret)}
        return {name: (secret, key or name) for name, (secret, _, key) in places.items()}

    @property
    def whole_secrets(self) -> list[str]:
        return [text for text in self.env_from_secret or () if "=" not in text]

    def check(self) -> None:
        if key := _first_repeated(_pairs(self.node_selector)):
            raise InputError(
                f"--node-selector gives {key} two values, and no node has both.", "Keep one."
            )
        if not all(re.fullmatch(_FROM_SECRET, text) for text in self.env_from_secret or ()):
            raise InputError(
                "--env-from-secret must be SECRET or NAME=SECRET:KEY.",
                "SECRET is a Secret's name, in small letters, digits, dashes and dots. For "
                "example: WANDB_API_KEY=team-keys:wandb",
            )
        if not all(re.match(f"{_VARIABLE}=", text) and _is_utf8(text) for text in self.env or ()):
            raise InputError(
                "--env must be NAME=VALUE, in UTF-8.", "For example: AWS_REGION=eu-west-1"
            )
        for name, text in _pairs(self.env):
            if names_a_secret(name) or _PASSWORD_IN_URL.search(text):
                raise InputError(
                    f"--env {name} would print a secret into the manifest.",
                    f"Put it in a Secret, and pass --env-from-secret {name}=SECRET:KEY.",
                )
        variables = [*_pairs(self.env), *_pairs(self.env_from_secret)]
        if repeated := _first_repeated(variables):
            raise InputError(f"The variable {repeated} is given two values.", "Keep one.")
        for name, _ in variables:
            if name in _SET_BY_THE_JOB:
                raise InputError(f"The Job sets {name} itself.", "Leave it out.")
            if name.startswith("TRAINER_"):
                raise InputError(
                    f"{name} would reach the pod unchecked.", "Give the setting as a flag."
                )


def _pairs(texts: tuple[str, ...] | None) -> list[tuple[str, str]]:
    """The name and the value of each text that is NAME=VALUE."""
    parts = (text.partition("=") for text in texts or ())
    return [(name, value) for name, has_value, value in parts if has_value]


def _first_repeated(pairs: list[tuple[str, str]]) -> str | None:
    names = [name for name, _ in pairs]
    return next((name for name in names if names.count(name) > 1), None)


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
