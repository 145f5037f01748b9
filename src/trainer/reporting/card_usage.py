"""The part of a model card that shows how to load and prompt the model."""

import shlex
from collections.abc import Collection

from trainer.reporting.command_line import Shorten
from trainer.reporting.markdown import code, fenced
from trainer.runs.folder import ADAPTER_CONFIG
from trainer.runs.manifest import Manifest

NAME_LINE = 'name = "."  # this folder, or its name on the hub'
_PEFT_IMPORTS = "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer"
_IMPORTS = "from transformers import AutoModelForCausalLM, AutoTokenizer"
_NEEDS_BASE = f"PEFT loads the base model that `base_model_name_or_path` in {ADAPTER_CONFIG} names."
_MOST_TOKENS = 200

_CHAT = """
messages = [{{"role": "user", "content": "Hello"}}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs, max_new_tokens={tokens}{end})
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_TEXT = """
inputs = tokenizer("It was", return_tensors="pt"{specials})
output = model.generate(**inputs, max_new_tokens={tokens}, do_sample=True)
print(tokenizer.decode(output[0], skip_special_tokens=True))"""


def usage(run: Manifest, files: Collection[str], short: Shorten, *, is_chat: bool) -> list[str]:
    """The paragraphs of that part. `files` are those of the model's folder."""
    settings = run.settings
    if factory := settings.get("model_factory"):
        place, _, function = factory.rpartition(":")
        command = f"trainer sample . --model-factory {shlex.quote(f'{short(place)}:{function}')}"
        return [
            "It is not a transformers model, and needs the code that built it, which is not here.",
            fenced(command, "bash"),
        ]
    is_adapter, has_tokenizer = ADAPTER_CONFIG in files, "tokenizer.json" in files
    trust = ", trust_remote_code=True" if settings.get("trust_remote_code") else ""
    kind = "AutoPeftModelForCausalLM" if is_adapter else "AutoModelForCausalLM"
    lines = [_PEFT_IMPORTS if is_adapter else _IMPORTS, "", NAME_LINE]
    lines.append(f"model = {kind}.from_pretrained(name{trust})")
    if not has_tokenizer:
        said = "It comes with no tokenizer: use the one that made its training tokens."
    elif is_chat and "chat_template.jinja" in files:
        said = "Prompt it through its chat template."
        if template := settings.get("prompt_template"):
            said += f" Its training prompts had the form {code(template)}."
        # PEFT stops only at the base's end tokens.
        end = (run.card or {}).get("end_token_id")
        prompting = _CHAT.format(
            tokens=_new_tokens(run), end="" if end is None else f", eos_token_id={end}"
        )
    else:
        said = "It was trained to continue text, not to follow instructions."
        specials = "" if run.inputs.get("bos") else ", add_special_tokens=False"
        prompting = _TEXT.format(tokens=_new_tokens(run), specials=specials)
    if has_tokenizer:
        lines += [f"tokenizer = AutoTokenizer.from_pretrained(name{trust})", prompting]
    return [said, fenced("\n".join(lines), "python"), *([_NEEDS_BASE] if is_adapter else [])]


def for_merged(card: str) -> str:
    """The card with the usage of a whole model in place of an adapter's."""
    card = card.replace(_PEFT_IMPORTS, _IMPORTS, 1).replace(f"\n\n{_NEEDS_BASE}", "", 1)
    return card.replace("model = AutoPeftModel", "model = AutoModel", 1)


def _new_tokens(run: Manifest) -> int:
    """Few enough to fit beside the prompt, since some models fail beyond their context."""
    return int(min(_MOST_TOKENS, max(1, run.settings["seq_len"] // 2)))
