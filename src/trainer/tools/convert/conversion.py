"""Convert a file: pick its project and our pipeline, give each key a meaning, check the result."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from trainer.errors import InputError
from trainer.pipelines.pipeline import Pipeline
from trainer.pipelines.registry import require_pipeline
from trainer.settings.adapter import AdapterSettings
from trainer.settings.convert import METHODS, PREFERENCE_LOSSES, ConvertSettings
from trainer.settings.familiar.conversions import count
from trainer.settings.familiar.meaning import Context, Fate, Meaning, differs, mapped, no_equal
from trainer.settings.familiar.projects import AXOLOTL, LLAMA_FACTORY, TRL, project_of
from trainer.settings.layers import resolve_recorded
from trainer.settings.urls import without_secrets
from trainer.tools.convert import axolotl, llama_factory, shared, trl
from trainer.tools.convert.draft import UNKNOWN, Draft, Keys, as_text
from trainer.tools.convert.reading import read_tree

_READERS = {
    AXOLOTL: (axolotl.method_and_adapter, axolotl.read),
    LLAMA_FACTORY: (llama_factory.method_and_adapter, llama_factory.read),
    TRL: (trl.method_and_adapter, trl.read),
}
_RULES = shared.FILE_RULES | {"loss_type": shared.LOSS, "pref_loss": shared.LOSS}
# Where all three differ from our own defaults.
_UNLESS_GIVEN = {"warmup_ratio": "0", "val_fraction": "0", "learn_template_tokens": "false"}

Setting = str | list[dict[str, str]]


@dataclass(frozen=True)
class Conversion:
    project: str
    pipeline: str
    settings: Mapping[str, Setting]
    defaults: tuple[str, ...]  # the settings that no key gave
    account: Mapping[str, Meaning]  # by their key
    warnings: tuple[str, ...]
    template: str  # for the file that `chat_template` names


def convert(path: Path, options: ConvertSettings, template_file: Path | None) -> Conversion:
    tree, repeated = read_tree(path)
    project = {name.lower(): name for name in _READERS}.get(options.project) or project_of(tree)
    if not project:
        raise InputError(
            f"{path} does not look like a file of axolotl, LLaMA-Factory or TRL.",
            "If it is one, say which with --project. A file of ours is given as --config.",
        )
    account: dict[str, Meaning] = {}
    try:
        draft = _draft(Keys(tree, account), account, project, path, options.method)
        draft.warnings += [f"{key} is given twice, and the last counts." for key in repeated]
        if draft.template and template_file:
            for key in ("chat_template", "chat_template_jinja"):
                if key in account and account[key].fate is Fate.DIFFERS:
                    account[key] = mapped(chat_template=str(template_file))
        return _finished(draft, project, options.gpus)
    except InputError as error:
        raise InputError(f"{path}: {error}".replace(" in run.json", "")) from None
    except ValueError as error:
        raise InputError(f"{path}: a count or a share in it must be {error}.") from None


def _draft(keys: Keys, account: dict[str, Meaning], project: str, path: Path, asked: str) -> Draft:
    method_and_adapter, read = _READERS[project]
    method, has_adapter = method_and_adapter(keys, str(Path(*path.parts[-2:])))
    method = method if asked == "auto" else asked
    if method not in METHODS:
        raise InputError(
            f"its method is {method[:40]!r}, and only {', '.join(METHODS)} are converted.",
            "For plain text, see `trainer continual --help`, and for rewards `trainer grpo --help`."
            " If the method is one of those converted, pass --method.",
        )
    draft = Draft(keys, account, _pipeline(method, has_adapter), method, has_adapter)
    draft.defaults |= shared.DEFAULTS
    draft.our_defaults |= _UNLESS_GIVEN | {"tune": "lora" if has_adapter else "full"}
    if method in PREFERENCE_LOSSES:
        draft.our_defaults["loss"] = method
    if project == TRL and asked == "auto":
        draft.warnings.append(f"TRL's files name no method. If it is not {method}, pass --method.")
    read(draft)
    return draft


def _pipeline(method: str, has_adapter: bool) -> Pipeline:
    pipeline = require_pipeline("dpo" if method in PREFERENCE_LOSSES else method)
    is_enough = not has_adapter or issubclass(pipeline.settings, AdapterSettings)
    return pipeline if is_enough else require_pipeline("lora")


def _finished(draft: Draft, project: str, gpus: int) -> Conversion:
    declared = draft.pipeline.settings.declarations()
    texts = {key: as_text(value) for key, value in draft.keys.left.items()}
    gpus = count(texts.get("num_processes", str(gpus)))
    context = Context(declared, draft.defaults | texts, gpus)
    for key, text in texts.items():
        meaning = _meaning(key, text, context)
        if isinstance(draft.keys.left[key], dict) and text in meaning.values.values():
            raise InputError(f"{key} takes one value, not a map.")
        draft.keys.take(key, meaning)
    given = _given(draft, context)
    defaults = draft.our_defaults | ({"processes": str(gpus)} if gpus > 1 else {})
    theirs = [_meaning(key, text, context) for key, text in draft.defaults.items()]
    for meaning in (*theirs, *draft.account.values()):
        defaults |= {**meaning.defaults, **meaning.values}
    values = {name: text for name, text in defaults.items() if name in declared} | given
    values |= {name: json.dumps(sources) for name, sources in draft.sources.items()}
    if missing := [name for name in ("model", "data") if name not in values]:
        raise InputError(f"it names no {' and no '.join(missing)}.", "Add that to the file.")
    settings: dict[str, Setting] = {**_only_used(draft, values), **draft.sources}
    if context.is_on("trust_remote_code"):
        draft.warnings.append("trust_remote_code runs the model's own code. Few models need it.")
    if gpus == 1:
        draft.warnings.append("The batch size is that of one GPU. If it ran on more, pass --gpus.")
    return Conversion(
        project,
        draft.pipeline.name,
        {name: settings[name] for name in ("model", *declared) if name in settings},
        tuple(name for name in settings if name not in given and name not in draft.sources),
        draft.account,
        tuple(draft.warnings),
        draft.template,
    )


def _meaning(key: str, text: str, context: Context) -> Meaning:
    try:
        return _RULES[key].meaning(text, context) if key in _RULES else UNKNOWN
    except ValueError as error:
        raise InputError(f"{key} must be {error}, not {without_secrets(text)[:80]!r}.") from None


def _given(draft: Draft, context: Context) -> dict[str, str]:
    """Our settings that their keys give, each checked."""
    values: dict[str, str] = {}
    for key, meaning in draft.account.items():
        for name, text in meaning.values.items():
            if name not in context.declared:
                draft.account[key] = no_equal("It is for another kind of training.")
                continue
            try:
                context.declared[name].parser.parse(text)
            except ValueError as error:
                shown = without_secrets(text)[:80]
                raise InputError(f"{key} must be {error}, not {shown!r}.") from None
            if values.setdefault(name, text) != text:
                draft.account[key] = differs(f"An earlier key sets {name} otherwise, and is kept.")
    return values


def _only_used(draft: Draft, values: Mapping[str, str]) -> dict[str, str]:
    """Check the settings together, and leave out those that the run would ignore."""
    schema = draft.pipeline.settings
    resolved = resolve_recorded(draft.pipeline.name, schema, values).settings.as_dict()
    kept = dict(values)
    for name in values:
        declaration = schema.declarations()[name]
        is_idle_split = name == "val_fraction" and "val_data" in values
        if (when := declaration.applies) and (is_idle_split or not when.holds(resolved)):
            del kept[name]
            fate = Fate.DIFFERS if name == "lora_dropout" and resolved[name] else Fate.NO_EQUAL
            note = f"{declaration.shown_name} applies only {when.description}."
            for key, meaning in draft.account.items():
                if name in meaning.values:
                    draft.account[key] = replace(meaning, fate=fate, note=note, values={})
    return kept
