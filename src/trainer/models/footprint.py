"""How big a model is and what it costs to train, worked out without building it."""

import math
from dataclasses import dataclass

from trainer.models.source import ModelSource
from trainer.settings.pretraining import ModelSettings

# Each chunk adds to the whole head's gradient, which would leave a GPU waiting for its memory.
LOGITS_PER_GPU_CHUNK = 1 << 27
LOGITS_PER_FROZEN_GPU_CHUNK = 1 << 25
# transformers maps the files while it upcasts them to float32.
BYTES_PER_LOADED_PARAMETER = 6


@dataclass(frozen=True)
class RowSizes:
    """The lengths of a task's rows, in tokens."""

    mean: float
    longest: int
    max_step_tokens: float = math.inf  # a file of records may hold fewer tokens than a step takes
    per_example: int = 1  # the rows that a step has for each one that its batch size counts


@dataclass(frozen=True)
class Frozen:
    """The part of a model that is not trained."""

    parameters: int
    stored_dtype: str
    streamed_bytes: int  # what stays in memory while it is streamed
    obstacle: str | None  # why it cannot be streamed
    largest_matrix: int = 0  # in a layer, in values

    @property
    def file_bytes(self) -> int:
        return self.parameters * (4 if self.stored_dtype == "float32" else 2)

    def held_bytes(self, weights: str, dtype: str, device: str) -> int:
        """The memory that the frozen weights take, when they are resident or streamed."""
        if self.obstacle:  # transformers maps the files while it loads them
            return 4 * self.parameters + (self.file_bytes if device == "cpu" else 0)
        if weights == "streamed":
            return self.streamed_bytes
        return 4 * self.parameters if (device, dtype) == ("cpu", "float32") else self.file_bytes


@dataclass(frozen=True)
class Footprint:
    """The sizes from which a model's memory and time are estimated."""

    parameters: int
    layers: int
    width: int
    # Values that the backward pass needs, for each token.
    activations_per_layer: int
    activations_of_head: int
    flops_per_token: int  # forward and backward
    muon_flops: int = 0  # in one update
    scratch_bytes: int = 0  # on a CPU, whatever the size of the micro-batch
    vocab_size: int = 0  # where logits are computed in chunks
    head_bytes: int = 0  # of a trained head
    slack: float = 1.5  # the allocator holds more than is live
    frozen: Frozen | None = None
    in_layers: int = 0  # parameters; 0 where that is unknown, and it cannot be sharded
    can_be_sharded: bool = True
    # What peft's layers make of the weights, whatever the size of the micro-batch.
    kept_bytes_per_layer: int = 0
    temporary_bytes: int = 0

    @property
    def trained_parameters(self) -> int:
        return self.parameters - (self.frozen.parameters if self.frozen else 0)

    def activation_bytes(self, tokens: int, checkpointed_layers: int) -> int:
        """The memory for the activations of a micro-batch of `tokens`.

        The lowest layers use gradient checkpointing. They run again one at a time, after the
        activations of the others have been freed.
        """
        layers = max(1, self.layers - checkpointed_layers)
        kept = layers * self.activations_per_layer
        values = checkpointed_layers * self.width + kept + self.activations_of_head
        of_weights = layers * self.kept_bytes_per_layer + self.temporary_bytes
        return int(self.slack * 4 * tokens * values) + of_weights


def gpt_footprint(shape: ModelSettings, context: int, vocab_size: int) -> Footprint:
    """The footprint of a new model of this shape, as `build.py` would make it."""
    width, mlp = shape.n_embd, shape.mlp_width
    if shape.arch == "modern":
        matrices = 4 * width * width + 3 * width * mlp
        vectors = 2 * width + 2 * width // shape.n_head
        outside = 2 * vocab_size * width + width
        activations = 8 * width + 2 * mlp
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
        activations_of_head=4 * width + 3 * mlp,  # the gradients inside one layer
        flops_per_token=6 * (shape.n_layer * (matrices + width * context) + vocab_size * width),
        muon_flops=27 * shape.n_layer * matrices * width,
        scratch_bytes=_logit_bytes(vocab_size),
        vocab_size=vocab_size,
        head_bytes=4 * vocab_size * width,
        in_layers=shape.n_layer * (matrices + vectors),
    )


def _logit_bytes(vocab_size: int) -> int:
    return min(200 << 20, 8192 * vocab_size)


def config_footprint(source: ModelSource, context: int) -> Footprint:
    """The footprint of any transformers model whose logits are computed in chunks."""
    from trainer.models.kernels.fused import can_fuse
    from trainer.models.kernels.packing import has_plain_attention
    from trainer.models.layers import layers_of

    config = source.config.get_text_config()
    width, layers = config.hidden_size, config.num_hidden_layers
    mlp = getattr(config, "intermediate_size", None)
    model = source.meta_model
    parameters = model.num_parameters()
    mlp = mlp if isinstance(mlp, int) else 4 * width
    is_fused = has_plain_attention(model, context) and all(map(can_fuse, layers_of(model)))
    return Footprint(
        parameters=parameters,
        layers=layers,
        width=width,
        activations_per_layer=8 * width + 2 * mlp if is_fused else 14 * width + 4 * mlp,
        activations_of_head=4 * width + 3 * mlp,
        flops_per_token=6 * (parameters + layers * width * context),
        scratch_bytes=_logit_bytes(config.vocab_size),
        vocab_size=config.vocab_size,
        head_bytes=4 * config.vocab_size * width,
        in_layers=sum(
            weight.numel() for layer in layers_of(model) for weight in layer.parameters()
        ),
    )
