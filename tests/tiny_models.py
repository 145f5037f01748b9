"""Tiny real chat models."""

import importlib.util
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from helpers import prose

from trainer.data.batch import IGNORED, Batch
from trainer.models.adapters.lora import Lora, attach, find_targets

# Written for these tests. It shows tools, and marks answers so that TRL can find them too.
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]


def published_templates():
    """The models' own templates, of which TRL ships copies."""
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {
        path.stem: path for path in sorted(folder.glob("*.jinja")) if "training" not in path.stem
    }


def chat_tokenizer(template=TEMPLATE, special=()):
    """A tiny chat tokenizer with two known traps: it adds a BOS as the template does, and its pad
    is its EOS."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320 + len(special),
        special_tokens=list(dict.fromkeys([*SPECIAL, *special])),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([prose(500), "user assistant system\n\n\n\n" * 20], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


def tiny_model(family="llama", **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
    options = {
        **sizes,
        **tokens,
        "max_position_embeddings": 8192,
        "initializer_range": 0.1,
        **changes,
    }
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )


def save_chat_model(folder, family="llama", template=TEMPLATE, dtype=torch.float32, **changes):
    tiny_model(family, **changes).to(dtype).save_pretrained(folder)
    chat_tokenizer(template).save_pretrained(folder)
    return folder


def saved_model(folder, family, tokenizer=None, **changes):
    model = tiny_model(family, **changes).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # ones and zeros would hide a norm or a bias in the wrong place
                weight.add_(0.3 * torch.randn_like(weight))
    model.save_pretrained(folder)
    (tokenizer or chat_tokenizer()).save_pretrained(folder)
    return model


def saved_adapter(folder, base, targets="all-linear", **changes):
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=11, target_modules=targets, **changes)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def stock_model(checkpoint, base):
    """A checkpoint as transformers or PEFT opens it, with its weights by our optimizer's names."""
    import peft

    load = transformers.AutoModelForCausalLM.from_pretrained
    if (checkpoint / "config.json").exists():
        model = load(checkpoint)
    else:
        model = peft.PeftModel.from_pretrained(load(base), checkpoint, is_trainable=True)
    return model, {
        name.removeprefix("base_model.model.").replace(".default", ""): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def rows_of(*trained_counts, prefix=3):
    """Random rows.

    The first five positions are not trained, and the first `prefix` tokens are the same in all.
    """
    generator = np.random.default_rng(0)
    rows = [generator.integers(0, 320, count + 6) for count in trained_counts]
    for row in rows:
        row[:prefix] = rows[0][:prefix]
    return [(row[:-1], np.where(np.arange(len(row) - 1) < 5, IGNORED, row[1:])) for row in rows]


def packed(rows):
    inputs, targets = (np.concatenate(part)[None] for part in zip(*rows, strict=True))
    return Batch(inputs, targets, tuple(len(row) for row, _ in rows))


def noisy_model(family, *, adapts=False, **changes):
    model = tiny_model(family, **changes)
    if adapts:
        attach(model, find_targets(model, "all-linear"), Lora(rank=2, alpha=4), seed=0)
    with torch.no_grad():
        for weight in model.parameters():  # ones and zeros would hide a part that is left out
            weight.add_(torch.randn_like(weight), alpha=0.3 if weight.ndim == 1 else 0.03)
    return model.train()
