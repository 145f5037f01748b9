"""Detects a file's shape: its record format, such as Alpaca or ShareGPT."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainer.data.readers.fields import Fields, plain_name
from trainer.data.readers.tables import HeaderHints
from trainer.data.records.messages import Conversation
from trainer.data.records.preferences import PAIR_FIELDS, chosen_field, is_transcript
from trainer.data.records.sides import CONTEXT, HISTORY, SYSTEM, Side, is_whole_chat, names_in
from trainer.data.records.turns import read_turns, turns_in
from trainer.errors import BadRecordError, suggest
from trainer.settings.field_template import FieldTemplate
from trainer.settings.records import RecordSettings

Record = Conversation | str  # a str is a plain-text record
PLAIN_TEXT = "text"  # the name of its shape


@dataclass(frozen=True)
class Shape:
    """A record format: where its text, its chat, or its prompt and response are."""

    name: str
    text: str | None = None
    chat: str | None = None  # a list of turns; a response, if there is one, follows it
    prompt: Side | None = None
    response: Side | None = None
    is_response_named: bool = False  # by a flag

    @property
    def needed(self) -> list[str]:
        sides = (self.text, self.chat, self.prompt, self.response)
        return [plain_name(name) for side in sides for name in names_in(side)]

    @property
    def has_usual_answer(self) -> bool:
        """Whether the answer is in a chat, or in a field with a name such as `response`."""
        names = map(plain_name, names_in(self.response))
        return self.response is None or any(
            name in (*RESPONSES, *_OTHER_RESPONSES) for name in names
        )


_CHATS = (
    Shape("messages", chat="messages"),
    Shape("sharegpt", chat="conversations"),
    Shape("messages", chat="conversation"),
)
_PAIR_NAMES = {
    ("instruction", "output"): "alpaca",
    ("instruction", "response"): "instruction/context/response",
    ("prompt", "completion"): "prompt/completion",
    ("prompt", "response"): "prompt/response",
    ("question", "answer"): "question/answer",
}
_PAIRS = [Shape(name, prompt=pair[0], response=pair[1]) for pair, name in _PAIR_NAMES.items()]
_PROMPTS = ("instruction", "prompt", "question", "query", "input")
RESPONSES = ("output", "response", "completion", "answer")
# These also name other things, such as a post's author, so they count only where nothing else does.
_OTHER_PROMPTS = (
    *("instructions", "prompts", "questions", "queries", "inputs"),
    *("q", "user", "human", "problem", "request", "user_message", "user_input", "input_text"),
)
_OTHER_RESPONSES = (
    *("outputs", "responses", "completions", "answers", "targets", "replies"),
    *("a", "assistant", "gpt", "bot", "ai", "solution", "reply", "target"),
    *("assistant_message", "assistant_response", "output_text", "target_text"),
)
_REFERENCES = ("answer", "ground_truth", "solution")  # the shortest first
_NAME_THEM = "Name two with --prompt-field and --response-field, by name or by number."


def find_shape(fields: Fields, settings: RecordSettings) -> Shape:
    """Choose the shape from a record's fields, and from the flags that name fields."""
    prompt_template, response_template = settings.field_templates()
    prompt = _checked(prompt_template, fields) or named_field(settings.prompt_field, fields)
    response = _checked(response_template, fields) or named_field(settings.response_field, fields)
    if prompt or response:
        shape = _completed(fields, prompt, response)
    elif plain_name(settings.text_field) != "text":
        fields.check(settings.text_field)
        shape = Shape(PLAIN_TEXT, text=plain_name(settings.text_field))
    else:
        shape = _usual_shape(fields) or _other_shape(fields)
    if shape is None and bool(prompt) != bool(response):
        side = "response" if prompt else "prompt"
        raise BadRecordError(
            f"cannot tell the {side}. {fields.listing()}",
            f"Name it with --{side}-field, by name or by number.",
        )
    if shape is None:
        problem = f"cannot tell the prompt and the answer. {fields.listing()}"
        raise BadRecordError(problem, _NAME_THEM)
    return shape


def find_shape_of_prompts(fields: Fields, settings: RecordSettings) -> Shape:
    """The same for records that need have no answer."""
    try:
        return find_shape(fields, settings)
    except BadRecordError:
        template, response_template = settings.field_templates()
        named = _checked(template, fields) or named_field(settings.prompt_field, fields)
        prompts: Sequence[Side] = [named] if named else _prompts(fields, ())
        taken = [name for prompt in prompts for name in names_in(prompt)]
        is_answered = _present(RESPONSES, fields, taken) or _other_responses(fields, taken)
        if len(prompts) != 1 or is_answered or settings.response_field or response_template:
            raise
        return Shape("prompt", prompt=prompts[0])


def find_shape_for_rewards(fields: Fields, settings: RecordSettings) -> Shape:
    """The same where, as in TRL, `prompt` is the prompt, and other fields are no obstacle."""
    if "prompt" in fields and not (settings.prompt_field or settings.prompt_template):
        settings = dataclasses.replace(settings, prompt_field="prompt")
    is_named = settings.response_field or settings.response_template
    for name in [] if is_named else _present(_REFERENCES, fields)[:1]:
        with suppress(BadRecordError):
            shape = find_shape(fields, dataclasses.replace(settings, response_field=name))
            return dataclasses.replace(shape, is_response_named=False)
    return find_shape_of_prompts(fields, settings)


def _usual_shape(fields: Fields) -> Shape | None:
    for shapes in (_CHATS, _PAIRS):
        matches = [shape for shape in shapes if all(name in fields for name in shape.needed)]
        if len(matches) > 1:
            options = " or as ".join("/".join(shape.needed) for shape in matches)
            remedy = "Name the chat with --response-field." if shapes is _CHATS else _NAME_THEM
            raise BadRecordError(f"this could be read as {options}.", remedy)
        if matches:
            return matches[0]
    prompts, responses = _present(_PROMPTS, fields), _present(RESPONSES, fields)
    if len(prompts) == len(responses) == 1:
        return _pair(prompts[0], responses[0])
    # Beside a lone prompt or response, a text field is more likely the other half than a document.
    if "text" in fields and not (prompts or responses):
        return Shape(PLAIN_TEXT, text="text")
    return None


def _other_shape(fields: Fields) -> Shape | None:
    """The shape of a preference pair, of a pair under other names, or of a chat under any."""
    prompts = _prompts(fields, ())
    responses = _present(RESPONSES, fields) + _other_responses(fields, ())
    if (chosen := chosen_field(fields)) and (PAIR_FIELDS[chosen] in fields or not responses):
        return _completed(fields, None, chosen, is_named=False)
    if len(prompts) == len(responses) == 1:
        return _pair(prompts[0], responses[0])
    chats = _chat_fields(fields, ())
    if len(chats) > 1:
        problem = f"the fields {' and '.join(map(repr, chats))} each hold turns."
        raise BadRecordError(problem, f"Name the chat with --response-field. {_NAME_THEM}")
    if chats and not responses:
        return Shape("messages", chat=chats[0])
    if chats and len(responses) == 1 and not prompts:
        is_chat = chats == responses
        return Shape("messages", chat=chats[0]) if is_chat else _pair(chats[0], responses[0])
    return None


def _completed(
    fields: Fields, prompt: Side | None, response: Side | None, *, is_named: bool = True
) -> Shape | None:
    """The shape of which one side, or both, are known."""
    if response is None:
        taken = names_in(prompt)
        responses = _present(RESPONSES, fields, taken) or _other_responses(fields, taken)
        if not responses and (chosen := chosen_field(fields)):
            responses = [chosen]
        if not responses and isinstance(prompt, str) and turns_in(fields, prompt):
            return Shape("messages", chat=prompt)
        return _pair(prompt, responses[0]) if prompt and len(responses) == 1 else None
    if prompt is not None:
        return _pair(prompt, response, is_named=is_named) if prompt != response else None
    prompts = _prompts(fields, names_in(response))
    is_whole = isinstance(response, str) and _holds_whole_chat(fields, response)
    chats = [] if is_whole else _chat_fields(fields, names_in(response))
    usual_chats = []
    if response in PAIR_FIELDS:
        # A pair's chat has the history that a field with only the last prompt lacks.
        usual_chats = [shape.chat for shape in _CHATS if shape.chat in chats]
    else:
        chats = [name for name in chats if not _chat_in(fields, name).ends_with_an_answer()]
    for found in (usual_chats, prompts[:1] if is_named else prompts, chats):
        if found:
            return _pair(found[0], response, is_named=is_named) if len(found) == 1 else None
    if isinstance(response, str) and is_whole:
        return Shape(response, response=response, is_response_named=is_named)
    return None


def _pair(prompt: Side | None, response: Side, *, is_named: bool = False) -> Shape:
    first, second = (side if isinstance(side, str) else "template" for side in (prompt, response))
    name = _PAIR_NAMES.get((first, second), f"{first}/{second}")
    return Shape(name, prompt=prompt, response=response, is_response_named=is_named)


def _prompts(fields: Fields, taken: Sequence[str]) -> list[str]:
    usual = _present(_PROMPTS, fields, taken)
    found = [name for name in usual if name not in CONTEXT]
    return found or usual or _of_text(_present(_OTHER_PROMPTS, fields, taken), fields)


def _other_responses(fields: Fields, taken: Sequence[str]) -> list[str]:
    others = _present(_OTHER_RESPONSES, fields, taken)
    if "a" in others and "b" in fields:
        others.remove("a")  # one of the options of a multiple-choice question
    return _of_text(others, fields)


def _present(names: Sequence[str], fields: Fields, taken: Sequence[str] = ()) -> list[str]:
    return [name for name in names if name in fields and name not in map(plain_name, taken)]


def _of_text(names: list[str], fields: Fields) -> list[str]:
    """Leave out fields of several values, such as the alternatives in SQuAD's `answers`."""
    return [name for name in names if not _holds_several(fields.peek(name))]


def _holds_several(value: object) -> bool:
    if isinstance(value, str):  # as pandas writes them to a table
        return value.startswith(("['", "{'"))
    return isinstance(value, dict | list)


def _chat_fields(fields: Fields, taken: Sequence[str]) -> list[str]:
    """The fields that hold turns, but for a rejected answer, a system prompt and history."""
    left_out = {*map(plain_name, taken), *SYSTEM, *(HISTORY if _prompts(fields, taken) else ())}
    return [
        name
        for name in fields.distinct_names
        if name not in left_out
        and "rejected" not in name
        and "non_preferred" not in name
        and turns_in(fields, name)
    ]


def _chat_in(fields: Fields, name: str) -> Conversation:
    return read_turns(turns_in(fields, name), name)


def _holds_whole_chat(fields: Fields, name: str) -> bool:
    is_text = name in PAIR_FIELDS and is_transcript(fields.peek(name))
    return is_text or is_whole_chat(_chat_in(fields, name))


def named_field(given: str | None, fields: Fields, remedy: str = _NAME_THEM) -> str | None:
    """The field that a flag gives by name or by number."""
    if given is None:
        return None
    if given.isdecimal() and 1 <= int(given) <= len(fields.names):
        return fields.names[int(given) - 1]
    fields.check(given, remedy)
    return plain_name(given)


def _checked(template: FieldTemplate | None, fields: Fields) -> FieldTemplate | None:
    for name in names_in(template):
        if template and name not in fields:
            fields.check(
                name,
                f"{suggest(name, fields.names)}{template.flag} takes only the names of fields, "
                "each in braces. Double a brace that is text.",
            )
    return template


def header_hints(settings: RecordSettings) -> HeaderHints:
    """The hints by which the table reader recognises a header of record fields."""
    given = [name for name in (settings.prompt_field, settings.response_field) if name]
    in_templates = [name for template in settings.field_templates() for name in names_in(template)]
    usual = {*_PROMPTS, *RESPONSES, *map(plain_name, [*given, *in_templates, settings.text_field])}
    usual = {name for name in usual if not name.isdecimal()}
    is_numbered = bool(given) and all(map(str.isdecimal, [*given, *in_templates]))

    def needed(cells: Sequence[str]) -> list[str]:
        """The fields that would be read if these cells were the header."""
        fields = Fields(dict.fromkeys(cells))
        if any(chosen in fields and PAIR_FIELDS[chosen] in fields for chosen in PAIR_FIELDS):
            return list(PAIR_FIELDS)
        try:
            shape = _other_shape(fields) if is_numbered else find_shape(fields, settings)
        except BadRecordError:
            return []
        return shape.needed if shape and all(name in fields for name in shape.needed) else []

    # Cells such as Q and A also occur in records, so they make a header only of the first line.
    def are_words(names: list[str]) -> bool:
        return any(len(name) > 1 or name in usual for name in names)

    return HeaderHints(
        settings.header,
        has_needed_names=lambda cells: not is_numbered and are_words(needed(cells)),
        is_usual_name=lambda cell: plain_name(cell) in usual,
        heads_if_first=lambda cells: (are_words if is_numbered else bool)(needed(cells)),
    )
