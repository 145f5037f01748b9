"""Loading a run's model into the caller's process, as transformers and PEFT would."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoTokenizer

from trainer.errors import InputError
from trainer.models.adapters.base_identity import require_own_base
from trainer.models.lookup import find_base, find_model
from trainer.progress import Display
from trainer.storage.volumes import lasting_cache


def load(run: str, options: Mapping[str, Any]) -> tuple[Any, Any]:
    trusts = bool(options.get("trust_remote_code"))
    found = find_model(run, trust_remote_code=trusts)
    if found.is_custom:
        raise InputError(
            f"{run} is a model of your own, which transformers cannot load.",
            f"Its state dict is {found.weight_files()[0]}.",
        )
    if not found.has("tokenizer.json"):
        raise InputError(f"{run} has no tokenizer.", f"Its model is in {found.path}.")
    found.weight_files()  # which checks them against their record
    tokenizer = AutoTokenizer.from_pretrained(found.path, trust_remote_code=trusts)
    if not found.is_adapter:
        return found.as_named.auto_class.from_pretrained(found.path, **options), tokenizer
    from peft import PeftModel

    base = find_base(found, None, None)
    require_own_base(found, base, lasting_cache(), Display())
    model = base.as_named.auto_class.from_pretrained(base.path, **options)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    # The template's end token may not be among those at which the base stops.
    ends = dict.fromkeys([*base.end_ids, tokenizer.eos_token_id])
    model.generation_config.eos_token_id = [end for end in ends if end is not None]
    return PeftModel.from_pretrained(model, found.path).eval(), tokenizer
