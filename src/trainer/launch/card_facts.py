"""What a model card needs of a run's inputs. It is recorded, since they may be gone by then."""

from typing import Any

from trainer.data.records.chat import chat_end_id
from trainer.engine.task import Task
from trainer.models.license import license_of
from trainer.runs.start import Start


def card_facts(task: Task, start: Start) -> dict[str, Any]:
    """The manifest's `card`. A resumed run keeps its own, whatever its base's card says now."""
    if start.manifest and start.manifest.card is not None and not start.origin:
        return start.manifest.card
    facts: dict[str, Any] = {}
    if task.weights.source and (terms := license_of(task.weights.source)):
        facts["license"] = terms
    is_chat_adapter = task.weights.is_adapter and task.is_of_records
    if is_chat_adapter and (end := chat_end_id(task.tokenizer)) is not None:
        facts["end_token_id"] = end
    return facts
