"""A model of your own, for --model-factory: any nn.Module from token ids to logits will do.

trainer continual --model-factory own_model.py:build --model-args width=128 \\
    --tokenizer bytes --data books/ --seq-len 128 --learning-rate 3e-3
"""

from torch import Tensor, nn


class Recurrent(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids: Tensor) -> Tensor:
        """From [batch, positions] to [batch, positions, vocabulary], never looking ahead."""
        return self.head(self.gru(self.embedding(ids))[0])


def build(vocab_size: int, width: int = 64) -> nn.Module:
    return Recurrent(vocab_size, width)
