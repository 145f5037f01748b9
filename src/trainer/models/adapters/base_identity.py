"""Tying an adapter to the base model that it was trained on, wherever the adapter is copied.

The base's hash is kept in `auto_mapping` of adapter_config.json. That is PEFT's field for facts
about the base, and the only one in which it keeps a key that it does not know without a warning.
"""

from pathlib import Path

from trainer.errors import InputError
from trainer.models.source import ModelSource
from trainer.progress import Display
from trainer.runs.folder import ADAPTER_CONFIG

_FIELD, _KEY = "auto_mapping", "base_model_sha256"


def base_identity(base: ModelSource) -> dict[str, str]:
    """The entry of `auto_mapping` that identifies the base."""
    return {_KEY: base.sha256(None, Display())}


def require_own_base(
    adapter: ModelSource, base: ModelSource, cache: Path | None, display: Display
) -> None:
    """Refuse a base model other than the one that the adapter was trained on, if that is known.

    On other weights an adapter still runs, and gives nonsense.
    """
    run, facts = adapter.manifest, adapter.adapter_config.get(_FIELD)
    carried = facts.get(_KEY) if isinstance(facts, dict) else None
    expected = carried or (run and run.inputs["model"])
    if not expected or expected == base.sha256(cache, display):
        return
    if run:
        own = run.settings["base_model" if "adapter" in run.inputs else "model"]
        remedy = f"Give it the base that it had, {own}."
    else:
        remedy = (
            f"Give it the base that it had. To use it on this one all the same, delete {_KEY} "
            f"from its {ADAPTER_CONFIG}."
        )
    raise InputError(
        f"{adapter.name} was trained on other weights than those of {base.name}.", remedy
    )
