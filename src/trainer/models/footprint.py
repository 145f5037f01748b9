"""How big a model is and what it costs to train, worked out without building it."""

import copy
from dataclasses import dataclass

from trainer.models import hub
from trainer.models.source import ModelSource
from trainer.settings.gpt import ModelSettings


@dataclass(frozen=True)
class Footprint:
    parameters: int
    layers: int
    width: int
    # Values that the backward pass needs, for each token.
    activations_per_layer: int
    activations_of_head: int
    flops_per_token: int  # forward and backward
    muon_flops: int = 0  # in one update
    scratch_bytes: int = 0  # whatever the size of the pass

    def activation_bytes(self, tokens: int, *, recomputing: bool) -> int:
        if recomputing:
            values = self.layers * self.width + self.activations_per_layer
        else:
            values = self.layers * self.activations_per_layer
        return 4 * tokens * (values + self.activations_of_head)


def gpt_footprint(shape: ModelSettings, context: int, vocab_size: int) -> Footprint:
    width, mlp = shape.n_embd, shape.mlp_width
    if shape.arch == "modern":
        matrices = 4 * width * width + 3 * width * mlp
        vectors = 2 * width + 2 * width // shape.n_head
        outside = 2 * vocab_size * width + width
        activations = 14 * width + 4 * mlp
    else:
        matrices = 4 * width * width + 2 * width * mlp
        vectors = 9 * width + mlp
        outside = (vocab_size + context + 2) * width
        # Attention dropout rules out the fused kernel, so the scores are kept.
        activations = 9 * width + 2 * mlp + (3 * shape.n_head * context if shape.dropout else 0)
    return Footprint(
        parameters=shape.n_layer * (matrices + vectors) + outside,
        layers=shape.n_layer,
        width=width,
        activations_per_layer=activations,
        activations_of_head=3 * vocab_size,
        flops_per_token=6 * (shape.n_layer * (matrices + width * context) + vocab_size * width),
        muon_flops=27 * shape.n_layer * matrices * width,
    )


def config_footprint(source: ModelSource, context: int) -> Footprint:
    """For any transformers model whose logits are computed in chunks."""
    import torch
    from transformers import AutoModelForCausalLM

    with hub.loading(f"the model {source.name}"), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(source.config), trust_remote_code=source.trust_remote_code
        )
    config = source.config.get_text_config()
    width, layers = config.hidden_size, config.num_hidden_layers
    mlp = getattr(config, "intermediate_size", None)
    parameters = model.num_parameters()
    return Footprint(
        parameters=parameters,
        layers=layers,
        width=width,
        activations_per_layer=14 * width + 4 * (mlp if isinstance(mlp, int) else 4 * width),
        activations_of_head=2 * width,
        flops_per_token=6 * (parameters + layers * width * context),
        # The gradients of the head and the embedding before they are added up, and a chunk.
        scratch_bytes=2 * 4 * config.vocab_size * width + (200 << 20),
    )
