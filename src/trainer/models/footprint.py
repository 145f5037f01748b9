"""How big a model is and what it costs to train, worked out without building it."""

from dataclasses import dataclass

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
