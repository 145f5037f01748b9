"""The licence that a model's own card states."""

import re
from contextlib import suppress
from typing import Any

import yaml

from trainer.models.source import ModelSource
from trainer.runs.folder import CARD

_FORMS = {
    "license": r"[\w.+ -]{1,100}",
    "license_name": r"[\w.+ -]{1,100}",
    "license_link": r"https://[^\s<>@]{1,300}",  # not a file of the base, which a result lacks
}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_MOST_CHARACTERS = 1 << 18


def license_of(model: ModelSource) -> dict[str, str]:
    """The hub's keys for a licence, or none. A checkpoint has no card, but its run knows."""
    stated = _metadata(model)
    if isinstance(named := stated.get("license"), list) and len(named) == 1:
        stated["license"] = named[0]
    terms = {
        key: value
        for key, form in _FORMS.items()
        if isinstance(value := stated.get(key), str) and re.fullmatch(form, value)
    }
    if "license" in terms:
        return terms
    return dict((model.manifest.card or {}).get("license", {})) if model.manifest else {}


def _metadata(model: ModelSource) -> dict[str, Any]:
    with (
        suppress(OSError, ValueError, RecursionError, yaml.YAMLError),
        (model.path / CARD).open(encoding="utf-8-sig", errors="replace") as card,
    ):
        found = _FRONT_MATTER.match(card.read(_MOST_CHARACTERS))
        if found and isinstance(content := yaml.safe_load(found[1]), dict):
            return content
    return {}
