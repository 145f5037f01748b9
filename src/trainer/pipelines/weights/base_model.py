"""The model that a command starts from: --model, or what --model-factory builds."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.data.records.tokenizers import sequence_length
from trainer.engine.task import Context
from trainer.errors import InputError
from trainer.models import lookup
from trainer.models.source import ModelSource, context_length
from trainer.settings.custom import CustomSettings, FactorySettings, factory_of
from trainer.settings.declare import Settings
from trainer.settings.layers import Resolved
from trainer.settings.urls import is_url
from trainer.storage.objects.places import local_path

log = logging.getLogger(__name__)


def seq_len_for(source: ModelSource, resolved: Resolved[Any]) -> int:
    """The sequence length for this model.

    A default or a preset's length is lowered to the model's context. The user's own never is.
    """
    length = resolved.settings.seq_len
    asked = None if resolved.sources["seq_len"] in ("default", "preset") else length
    return sequence_length(source, asked, length or context_length(source.config))


def vocab_size_of(source: ModelSource) -> int:
    """The size of a model's vocabulary, which the adapter that it comes with may have changed."""
    if source.adapter:
        from trainer.models.adapters.reading import read_for_peft

        return read_for_peft(source.adapter, source).vocab_size(source.meta_model)
    return int(source.config.get_text_config().vocab_size)


def find_base(resolved: Resolved[Any], context: Context | None) -> ModelSource:
    """Find --model, at the revision that a resumed run started from.

    If it is an adapter, the result is its base, which holds it as `adapter`.
    """
    settings = resolved.settings
    found = _find_given(settings, context)
    if not found.is_adapter:
        if resolved.is_given("base_model"):
            log.warning("--base-model is ignored: %s is a whole model.", found.name)
        return found
    name = settings.base_model or found.adapter_config.get("base_model_name_or_path")
    is_same = context and context.settings_before.get("base_model", name) == name
    pinned = context.inputs_before.get("revision") if context and is_same else None
    return _base_of(found, settings, pinned)


def find_base_of_checkpoint(resolved: Resolved[Any], context: Context) -> ModelSource:
    """Find the base model of the adapter that --resume PATH continues.

    If its run started from an adapter, the checkpoint takes that one's place, which may be gone.
    """
    settings, parent = resolved.settings, context.parent
    assert parent and parent.manifest
    run = parent.manifest
    from_adapter = "adapter" in run.inputs
    # The run's --model may be relative to another folder. Its adapter has the whole path.
    is_local = not run.inputs["revision"]
    is_here = is_url(settings.model) or Path(settings.model).is_dir()
    is_elsewhere = settings.extend and is_local and not is_here
    if (from_adapter or is_elsewhere) and settings.model == run.settings["model"]:
        base = _base_of(parent, settings, run.inputs["revision"])
    elif (base := find_base(resolved, context)).adapter:
        log.warning("--model gives only its base: the adapter is that of %s.", parent.name)
    return replace(base, adapter=parent if from_adapter else None)


def _find_given(settings: Any, context: Context | None) -> ModelSource:
    before = context.settings_before if context else {}
    # A run stays with the commit that it started from, wherever the branch has moved since.
    pinned = before["revision"] if before.get("model") == settings.model else None
    source = lookup.find_model(
        settings.model, settings.revision or pinned, trust_remote_code=settings.trust_remote_code
    )
    _require_outside_out(source, f"--model {settings.model}", settings)
    return source


def _base_of(adapter: ModelSource, settings: Any, pinned: str | None) -> ModelSource:
    is_own = settings.base_model == adapter.adapter_config.get("base_model_name_or_path")
    base = lookup.find_base(adapter, None if is_own else settings.base_model, pinned)
    _require_outside_out(base, f"The base model {base.name}", settings)
    return replace(base, adapter=adapter)


def _require_outside_out(source: ModelSource, what: str, settings: Any) -> None:
    if not source.hub_name and source.path.resolve().is_relative_to(
        local_path(settings.out).resolve()
    ):
        raise InputError(
            f"{what} lies in --out, where this run would replace it.", "Choose another --out."
        )


def find_saved(resolved: Resolved[Any], context: Context) -> ModelSource | None:
    """The saved model that gives the first weights and the tokenizer.

    That is the checkpoint of --resume PATH, or else --model. With --model-factory there may be
    none.
    """
    settings = resolved.settings
    has_factory = factory_of(settings) is not None
    if context.parent or (has_factory and not resolved.is_given("model")):
        return context.parent
    if settings.model is None:
        raise InputError(
            "There is no model to train further.",
            "Give --model a run, a folder or a name on the hub; or try --preset demo.",
        )
    if has_factory and settings.init_weights:
        raise InputError("--model and --init-weights both give the weights.", "Keep one of them.")
    return find_base(resolved, context)


def with_factory(
    saved: ModelSource | None,
    settings: Settings,
    tokens: int | None,
    *,
    added: int = 0,
    seed: int = 0,
    seq_len: int | None = None,
) -> ModelSource:
    """The factory's model if the settings name one, and else `saved`.

    Of the tokenizer's `tokens`, the last `added` are new to the weights.
    """
    if not (isinstance(settings, FactorySettings) and settings.model_factory):
        assert saved
        return saved
    from trainer.models.custom.factory import Factory
    from trainer.models.custom.model import CustomSource

    if saved and not saved.is_custom:
        raise InputError(f"{saved.name} is a transformers model.", "Leave out --model-factory.")
    described = saved.custom_config if saved else {}
    arguments = {**described.get("model_args", {}), **(settings.model_args or {})}
    tokens = max(tokens or 0, described.get("vocab_size", 0)) or arguments.get("vocab_size")
    if not isinstance(tokens, int):
        raise InputError(
            "The size of the model's vocabulary is unknown.",
            "Name its --tokenizer, or put vocab_size in --model-args.",
        )
    in_training = settings if isinstance(settings, CustomSettings) else None
    init_weights = (
        Path(in_training.init_weights) if in_training and in_training.init_weights else None
    )
    return CustomSource(
        saved.path if saved else Path(),
        saved.manifest if saved else None,
        hashed=saved.hashed if saved else {},
        factory=Factory(settings.model_factory),
        arguments=arguments,
        tokens=tokens,
        tokens_before=tokens - added,
        weights=saved.weight_files()[0] if saved else init_weights,
        allow_partial=in_training is not None and in_training.allow_partial_weights,
        seed=seed,
        context=seq_len or described.get("context"),
    )
