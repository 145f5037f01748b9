"""What a model generated. This imports no torch, since a process that only scores needs it."""

from dataclasses import dataclass, field

from trainer.data.records.question import Question


@dataclass
class Completion:
    """The new ids, without the end token. If it has not ended, a limit on length has cut it."""

    ids: list[int] = field(default_factory=list)
    end_id: int | None = None  # of the token that ended it
    limit: int = 1  # the most tokens that it could have had
    entropy: float | None = None  # summed over its tokens, if they were sampled in a batch

    @property
    def has_ended(self) -> bool:
        return self.end_id is not None

    @property
    def with_end(self) -> list[int]:
        return self.ids if self.end_id is None else [*self.ids, self.end_id]


@dataclass(frozen=True)
class Answer:
    """What a model answered to a question."""

    question: Question
    completion: Completion
    text: str  # all that it wrote
    reasoning: str
    reply: str  # what follows the reasoning
    reference: str | None  # the question's, likewise without reasoning
    tagged: str = ""  # all that it wrote, with the tags of its reasoning
    has_reasoning_format: bool = False  # reasoning between one pair of tags, and then a reply
