"""Write a checkpoint of Llama-3.1-8B's shape, with random bfloat16 weights: 16 GB.

It takes SmolLM2's tokenizer and chat template, since Llama's own are gated.
"""

import argparse
import itertools
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

INDEX = "model.safetensors.index.json"


def write_8b_shape(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_8b_shape(parser.parse_args().folder)
