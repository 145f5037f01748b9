"""From a prompt to text."""

from transformers import PreTrainedModel

from trainer.data.tokenizer import Tokenizer
from trainer.models.generate import Sampling, generate


def continue_text(
    model: PreTrainedModel, tokenizer: Tokenizer, prompt: str, sampling: Sampling
) -> str:
    """The prompt and what the model writes after it."""
    ids = tokenizer.encode(prompt).tolist()
    new = generate(model.eval(), ids or _opening(tokenizer), sampling, tokenizer.size)
    # Decoded together, since a token's text can depend on the one before it.
    return prompt + tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :]


def _opening(tokenizer: Tokenizer) -> list[int]:
    """With no prompt, start a line: a model of a single text has never seen the end token."""
    if tokenizer.can_encode("\n") and len(newline := tokenizer.encode("\n")):
        return [int(token) for token in newline]
    return [tokenizer.end_id or 0]
