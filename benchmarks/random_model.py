"""Models with random weights: a tiny one, and Llama-3.1-8B's shape in bfloat16, which is 16 GB.

Both take SmolLM2's tokenizer and chat template, since Llama's own are gated.
"""

import itertools
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

INDEX = "model.safetensors.index.json"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_tiny(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_8b_shape(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    config = LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128_256,
        max_position_embeddings=131_072,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    torch.manual_seed(0)
    places = {}
    by_layer = itertools.groupby(weights, lambda name: name.split(".")[:3])
    for number, (_, names) in enumerate(by_layer, start=1):
        shard = {name: torch.ones(weights[name].shape, dtype=torch.bfloat16) for name in names}
        for weight in shard.values():
            if weight.ndim == 2:
                for rows in weight.split(1024):
                    rows.copy_(torch.empty(rows.shape).normal_(std=0.02))
        file = f"model-{number:05d}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        places |= dict.fromkeys(shard, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
