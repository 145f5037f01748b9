"""How much of its node's disk a pod asks for by default.

It is an estimate from the settings alone, since `trainer k8s` opens neither data nor model. If it
is too low the Job fails and says so, and if it is too high the pod waits for a node.
"""

import logging
import math
import re

from trainer.cli.kubernetes.paths import Paths, is_downloaded
from trainer.models.footprint import gpt_footprint
from trainer.settings.adapter import adapter_settings
from trainer.settings.layers import Resolved
from trainer.settings.pretraining import PretrainingSettings
from trainer.settings.records import BaseModelSettings
from trainer.settings.training import TrainSettings
from trainer.settings.urls import is_url

WITHOUT_CACHE = 2 << 30  # /tmp and the logs
_BESIDES_WEIGHTS = 10 << 30  # those, data, its tokens and compiled kernels
# Bytes for each parameter. The hub has 16-bit weights, and names round their number down.
_FROM_HUB, _FROM_STORE, _INT8_COPY, _CHECKPOINT = 2.5, 4, 1, 12
_ADAPTER_SHARE_PER_RANK, _WHOLE_MODULES_SHARE = 0.001, 0.25
_ASSUMED_PRETRAINED, _ASSUMED_NEW, _ASSUMED_VOCABULARY, _ASSUMED_KEPT = 4e9, 0.5e9, 50_304, 3
_SIZE_IN_NAME = re.compile(r"(?<![a-z\d.])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d+)?)([bm])(?![a-z\d])")

log = logging.getLogger(__name__)


def with_cache(resolved: Resolved[TrainSettings], paths: Paths) -> int:
    """The bytes for a pod whose /cache is on its node, in whole GiB."""
    per_parameter = _bytes_per_parameter(resolved.settings, paths)
    known = _count_parameters(resolved)
    is_pretrained = isinstance(resolved.settings, BaseModelSettings)
    parameters = known or (_ASSUMED_PRETRAINED if is_pretrained else _ASSUMED_NEW)
    gibibytes = math.ceil((_BESIDES_WEIGHTS + per_parameter * parameters) / 2**30)
    if per_parameter and not known:
        log.warning(
            "The settings do not tell the model's size. Each pod asks for %d GiB of disk, which "
            "suits %gB parameters. To change that, pass --ephemeral-storage.",
            gibibytes,
            parameters / 1e9,
        )
    return gibibytes << 30


def _bytes_per_parameter(settings: TrainSettings, paths: Paths) -> float:
    base, trained_share = 0.0, 1.0
    if (model := _base_model(settings)) and is_downloaded(model):
        base = _FROM_STORE if is_url(model) else _FROM_HUB
    if adapter := adapter_settings(settings):
        base += _INT8_COPY if adapter.quantize_base == "int8" else 0
        trained_share = adapter.rank * _ADAPTER_SHARE_PER_RANK
        trained_share += _WHOLE_MODULES_SHARE if adapter.train_modules else 0
    stored = dict(paths.urls)
    starts = {stored.get("resume"), stored.get("extend")} - {None, stored.get("out")}
    checkpoints = len(starts)
    if paths.out_is_stored:
        # One more is being written, and model/, best/ and an export together are as large as one.
        checkpoints += (settings.keep_checkpoints or _ASSUMED_KEPT) + 2
    return base + checkpoints * _CHECKPOINT * trained_share


def _base_model(settings: TrainSettings) -> str | None:
    if isinstance(settings, BaseModelSettings):
        return settings.base_model or settings.model
    return None


def _count_parameters(resolved: Resolved[TrainSettings]) -> float | None:
    """The model's size from its name or shape, or None if it is decided only in the pod."""
    settings = resolved.settings
    comes_from_a_run = settings.extend or isinstance(settings.resume, str)
    is_named = any(map(resolved.is_given, {"model", "base_model"} & resolved.sources.keys()))
    if settings.as_dict().get("model_factory") or (comes_from_a_run and not is_named):
        return None
    if isinstance(settings, PretrainingSettings):
        if settings.time_budget and not any(map(resolved.is_given, ("preset", *settings.SHAPE))):
            return None
        return gpt_footprint(settings, settings.seq_len, _ASSUMED_VOCABULARY).parameters
    path = (_base_model(settings) or "").lower()
    for part in reversed(path.split("/")):
        sizes = [
            int(experts or 1) * float(count) * (1e9 if unit == "b" else 1e6)
            for experts, count, unit in _SIZE_IN_NAME.findall(part)
        ]
        if sizes:
            return max(sizes)
    return None
