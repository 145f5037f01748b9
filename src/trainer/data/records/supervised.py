"""Makes of a record's fields the conversation that supervised fine-tuning trains on."""

from trainer.data.readers.fields import Fields, is_blank
from trainer.data.records.marks import verdict
from trainer.data.records.messages import Conversation, gist
from trainer.data.records.preferences import PAIR_FIELDS, Pair, chosen_field, read_pair
from trainer.data.records.shapes import RESPONSES, Shape
from trainer.data.records.sides import joined, read_answer, read_opening, read_prompt
from trainer.data.records.turns import read_turns
from trainer.errors import BadRecordError

CHOSEN = (
    "are preference pairs: the chosen answer is trained, and not the rejected one; "
    "`trainer dpo` learns from both"
)


def read_conversation(fields: Fields, shape: Shape) -> Conversation:
    """A record's conversation. Of a preference pair, that with the chosen answer."""
    prompt = read_before_answer(fields, shape)
    if shape.response in PAIR_FIELDS:
        return _chosen_of(read_pair(fields, str(shape.response), prompt))
    if shape.response is None:
        record = _with_separate_answer(prompt, fields)
    else:
        record = joined(prompt, read_answer(fields, shape.response))
    chosen = chosen_field(fields)
    if chosen is None or chosen in shape.needed:
        return record
    if is_blank(fields.peek(chosen)) and is_blank(fields.peek(PAIR_FIELDS[chosen])):
        return record
    if shape.is_response_named or record.ends_with_an_answer():
        return _own_or_chosen(record, fields, shape, chosen)
    return _chosen_of(read_pair(fields, chosen, prompt))


def read_before_answer(fields: Fields, shape: Shape) -> Conversation:
    """A record without its response field: its prompt, or its whole chat."""
    if shape.prompt is not None:
        return read_prompt(fields, shape.prompt, set(shape.needed))
    chat = read_turns(fields.require(shape.chat), shape.chat) if shape.chat else Conversation([])
    record = read_opening(fields, set(shape.needed), chat)
    record.extend(chat)
    return record


def _with_separate_answer(chat: Conversation, fields: Fields) -> Conversation:
    """A chat that ends with a prompt is answered by a field such as `response`, if there is one."""
    if not chat.messages or chat.messages[-1]["role"] == "assistant":
        return chat
    names = [
        name for name in RESPONSES if fields.is_unread(name) and not is_blank(fields.peek(name))
    ]
    if len(names) != 1:
        return chat
    chat.make_context(len(chat.messages))
    return joined(chat, read_answer(fields, names[0]))


def _own_or_chosen(own: Conversation, fields: Fields, shape: Shape, chosen: str) -> Conversation:
    """Of a record with an answer beside a pair: that answer, unless it is the rejected one."""
    if isinstance(flag := fields.peek(chosen), bool) or (
        verdict(flag) is not None and PAIR_FIELDS[chosen] not in fields
    ):
        return own  # the field is a label
    trial = fields.copy()
    try:
        pair = read_pair(trial, chosen, read_before_answer(trial, shape))
    except BadRecordError:
        return own  # and the pair is named as unused
    advice = f"--response-field {chosen} trains the chosen one, and `trainer dpo` on the pair"
    if pair.rejected and _end_alike(own, pair.chosen):
        fields.get(chosen)
        fields.get(PAIR_FIELDS[chosen])
        own.remarks.add(CHOSEN)
    elif pair.rejected and _end_alike(own, pair.rejected):
        if not shape.is_response_named:
            fields.get(chosen)
            fields.get(PAIR_FIELDS[chosen])
            pair.chosen.remarks.add("have the rejected answer as their own, which is not trained")
            return _chosen_of(pair)
        own.remarks.add(f"train their rejected answer, as the flags ask; {advice}")
    elif not (shape.is_response_named or _end_alike(own, pair.chosen)):
        own.remarks.add(f"train their own answer, and not the chosen one beside it; {advice}")
    return own


def _chosen_of(pair: Pair) -> Conversation:
    if pair.rejected:
        pair.chosen.remarks.add(CHOSEN)
    return pair.chosen


def _end_alike(record: Conversation, other: Conversation) -> bool:
    return [*map(gist, record.messages[-1:])] == [*map(gist, other.messages[-1:])]
