"""Where a Job's files are: on which volumes, and in which object stores."""

import logging
import os
from pathlib import PurePosixPath

from trainer.errors import InputError
from trainer.settings import values
from trainer.settings.declare import flag
from trainer.settings.kubernetes import JobSettings
from trainer.settings.layers import Resolved
from trainer.settings.scoring import METRICS, names_code
from trainer.settings.sources import SOURCES, is_local, paths_of
from trainer.settings.training import TrainSettings
from trainer.settings.urls import is_url

# On the hub, or of a module.
_MAY_BE_NAMES = ("model", "base_model", "tokenizer", "model_factory")

log = logging.getLogger(__name__)


class Paths:
    """The files and URLs that a command names, as its pod will see them."""

    def __init__(self, resolved: Resolved[TrainSettings]) -> None:
        settings, named = resolved.settings, _named(resolved)
        if isinstance(settings.extend, str) and not resolved.is_given("out"):
            named.append(("out", settings.extend))
        self.urls = [(name, text.rstrip("/")) for name, text in named if is_url(text)]
        self.files = [
            (name, PurePosixPath(os.path.normpath(text)))
            for name, text in named
            if _is_file(name, text)
        ]
        stored, self._extends = dict(self.urls), bool(settings.extend)
        self.out_is_stored = "out" in stored
        # --extend takes the data that its run recorded. That of a stored run is likely stored too.
        extends_stored = "extend" in stored or (settings.extend is True and self.out_is_stored)
        self._reads_default_data = resolved.sources["data"] == "default" and not extends_stored

    def uses_store(self, scheme: str) -> bool:
        return any(url.startswith(f"{scheme}:") for _, url in self.urls)

    def check(self) -> None:
        out = dict(self.urls).get("out") or dict(self.files).get("out", PurePosixPath("/output"))
        if ("data", out) in (*self.files, *self.urls):
            raise InputError(
                "--data is the folder that the run writes to.",
                "Choose another --out." if self.out_is_stored else "Give one in /data.",
            )
        for name, path in self.files:
            if name == "out" and not path.is_relative_to("/output"):
                raise InputError(
                    f"--out {path} would go with the pod.",
                    "Put it in /output, or in a store: s3://BUCKET/RUN.",
                )
            if not path.is_absolute():
                raise InputError(
                    f"{flag(name)} {path} is not a path in the pod.",
                    "Copy it to the data volume, and give it as /data/...",
                )
            if not any(map(path.is_relative_to, ("/data", "/output", "/cache", "/opt/trainer"))):
                log.warning("%s %s is on none of the Job's volumes.", flag(name), path)

    def claims(self, job: Resolved[JobSettings], job_name: str) -> dict[str, str]:
        """The claim for each mount point: those that the run needs, and those that were named."""
        settings, claims = job.settings, {}
        for folder, setting, claim, is_default in (
            ("/data", "data_claim", settings.data_claim, self._reads_default_data),
            ("/output", "output_claim", settings.output_claim, not self.out_is_stored),
        ):
            is_needed = is_default or any(path.is_relative_to(folder) for _, path in self.files)
            if is_needed or job.is_given(setting):
                claims[folder] = claim or f"{job_name}-output"
            # An extended run reads the paths that it recorded, which are not known here.
            if folder in claims and not (is_needed or self._extends):
                log.warning(
                    "%s is mounted at %s, but no setting names a path there.", flag(setting), folder
                )
        return claims | ({"/cache": settings.cache_claim} if settings.cache_claim else {})


def is_downloaded(model: str) -> bool:
    """Whether a model comes from the hub or a store, and not from a volume."""
    return not _is_file("model", model)


def _is_file(name: str, text: str) -> bool:
    looks_like_one = text.startswith(("/", ".", "~")) or ".py:" in text or os.path.exists(text)
    return is_local(text) and (looks_like_one or name not in _MAY_BE_NAMES)


def _named(resolved: Resolved[TrainSettings]) -> list[tuple[str, str]]:
    """The given settings that may name files, each with its text."""
    settings, given, texts = resolved.settings, resolved.settings.as_dict(), []
    for name, declared in settings.declarations().items():
        if name == "config" or not resolved.is_given(name):
            continue
        if declared.parser is SOURCES and not isinstance(given[name], str):
            texts += [(name, path) for path in paths_of(given[name])]
        if declared.parser is METRICS:
            texts += [(name, spec) for spec in given[name] if names_code(spec) and ".py:" in spec]
        is_path = declared.parser in (
            values.PATH,
            values.PATH_OR_URL,
            values.SWITCH_OR_PATH,
            SOURCES,
        )
        if (is_path or name in _MAY_BE_NAMES) and isinstance(given[name], str):
            text = resolved.texts[name]
            texts.append((name, given[name] if text.startswith(("[", "{")) else text))
    return texts
