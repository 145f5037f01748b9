"""What the JSON files of a run must hold before any of it is used. They may hold more.

msgspec checks them, since it imports several times faster than pydantic, and `status` and `--help`
wait for that. Callers keep the JSON that they read: msgspec's converted copy drops unknown keys.

A "problem" is the rest of a sentence that begins with the file's name, or None for valid content.
"""

import itertools
import re
import sys
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Meta

Status = Literal["running", "stopped", "finished", "failed"]

_MAX_INT, _MAX_FLOAT = 2**63 - 1, sys.float_info.max
_Count = Annotated[int, Meta(ge=0, le=_MAX_INT)]
_Positive = Annotated[int, Meta(ge=1, le=_MAX_INT)]
_Integer = Annotated[int, Meta(ge=-_MAX_INT - 1, le=_MAX_INT)]
_Finite = _Integer | Annotated[float, Meta(ge=-_MAX_FLOAT, le=_MAX_FLOAT)]
_Measure = _Finite | None
_Scores = dict[str, _Measure]
# The only surrogates that a file's name can hold are those that stand for undecodable bytes.
_Name = Annotated[str, Meta(pattern=r"\A[^\0\ud800-\udc7f\udd00-\udfff]+\Z")]
_Keys = Annotated[str, Meta(pattern=r"\A([0-9a-f]{16})*\Z")]


class _Arithmetic(TypedDict):
    device: Literal["cpu", "cuda"]
    dtype: Literal["float32", "float16", "bfloat16"]
    threads: Annotated[int, Meta(ge=1, le=1024)]
    processes: NotRequired[Annotated[int, Meta(ge=1, le=1 << 22)]]
    compile: bool
    deterministic: NotRequired[bool]
    portable: NotRequired[bool]
    weights: NotRequired[Literal["resident", "streamed"]]
    tokens_per_pass: _Positive
    recomputed_layers: NotRequired[_Count]
    parallel: NotRequired[Literal["auto", "ddp", "fsdp"]]
    cpu_library: NotRequired[Literal["default", "onednn"]]
    generation_batch: NotRequired[_Positive]


ARITHMETIC_KEYS = tuple(_Arithmetic.__annotations__)
# What a run computed with if it records nothing for these.
UNRECORDED_ARITHMETIC = {"cpu_library": "default"}


class _ArithmeticChange(_Arithmetic):
    from_step: _Count


class _Source(TypedDict):
    path: _Name


_Sources = Annotated[list[_Name | _Source], Meta(min_length=1)]


class _Settings(_Arithmetic):
    batch_size: _Positive
    grad_accum: _Positive
    seq_len: _Positive
    nodes: NotRequired[Annotated[int, Meta(ge=1, le=4096)]]
    defaults_version: NotRequired[_Positive]
    time_budget: NotRequired[_Measure]
    patience: NotRequired[_Positive | None]
    metric: NotRequired[list[str] | None]
    reward: NotRequired[list[str]]
    data: _Name | _Sources
    val_data: _Name | _Sources | None
    model: NotRequired[_Name | None]
    revision: NotRequired[_Name | None]
    tokenizer: NotRequired[_Name | None]
    max_steps: _Count | None
    val_fraction: Annotated[float, Meta(ge=0, lt=1)] | None
    optimizer: str
    gradient_checkpointing: bool


class _StreamPart(TypedDict):
    first: _Count
    tokens: _Count
    sha256: str


class _StreamValidation(TypedDict):
    tokens: _Count
    sha256: str | None


class _TextFile(TypedDict):
    name: str
    lengths: Annotated[list[_Count], Meta(min_length=1)]
    sha256: list[str | None]


class _Stream(msgspec.Struct):
    parts: Annotated[list[_StreamPart], Meta(min_length=1)]
    validation: _StreamValidation
    text: list[_TextFile]
    val_text: list[_TextFile]
    others: list["_Stream"] = []
    val_streams: list["_Stream"] = []
    rounds: list[list[_Count]] = []

    def __post_init__(self) -> None:
        for files in (self.text, self.val_text):
            counts = {len(file["lengths"]) for file in files}
            counts |= {len(file["sha256"]) for file in files}
            if len(counts) > 1:
                raise ValueError("every file needs a length and a hash for every addition")
        parts = [index for index, own in enumerate((self, *self.others)) for _ in own.parts]
        if (self.others or self.rounds) and sorted(itertools.chain(*self.rounds)) != parts:
            raise ValueError("every part needs a round")


class _FoundSource(TypedDict):
    name: str
    path: _Name
    location: _Name
    commit: NotRequired[str | None]


class _Inputs(TypedDict):
    data: str
    bos: NotRequired[bool]
    model_location: NotRequired[_Name]
    token_rows: NotRequired[list[int]]
    template_tokens: NotRequired[list[str]]
    model_files: NotRequired[dict[str, str]]
    tokenizer_files: NotRequired[dict[str, str]]
    stream: NotRequired[_Stream]
    sources: NotRequired[list[_FoundSource]]
    val_sources: NotRequired[list[_FoundSource]]


class _Origin(TypedDict):
    path: _Name
    sha256: _Name
    run_id: _Name
    reset_optimizer: bool
    reset_step: bool
    step: _Count
    settings: _Settings
    inputs: _Inputs


class _Export(TypedDict):
    name: _Name
    sha256: str


class Outcome(TypedDict):
    verdict: str  # ok, worse_than_start, past_best, collapsed or no_signal
    problem: str | None
    advice: str | None


class Metric(TypedDict):
    value: _Measure
    initial: _Measure
    best: _Measure


class _Result(TypedDict):
    weights_sha256: str
    val_loss: _Measure
    loss: NotRequired[_Measure]
    files: list[_Name]
    exports: NotRequired[dict[str, _Export]]
    outcome: NotRequired[Outcome]
    metrics: NotRequired[dict[str, Metric]]
    stopped_early: NotRequired[bool]


class _Environment(TypedDict):
    packages: dict[str, str]


class _License(TypedDict):
    license: str
    license_name: NotRequired[str]
    license_link: NotRequired[str]


class _Card(TypedDict):
    license: NotRequired[_License]
    end_token_id: NotRequired[_Count]


class _Manifest(TypedDict):
    pipeline: str
    settings: _Settings
    inputs: _Inputs
    environment: _Environment
    run_id: str
    status: Status
    step: _Count
    checkpoint_step: _Count | None
    arithmetic: list[_ArithmeticChange]
    origins: list[_Origin]
    result: _Result | None
    recipe_checks: NotRequired[dict[str, str]]
    steps: NotRequired[_Count | None]
    epochs_offset: NotRequired[_Finite]
    summary: NotRequired[dict[str, str]]
    card: NotRequired[_Card | None]


class _BaseModel(TypedDict):
    model: str | None
    revision: str | None


class _WithTokenizer(TypedDict):
    tokenizer: str


class _HeldRecords(TypedDict):
    trained_keys: _Keys
    held_out_records: _Count
    held_out_keys: _Keys
    largest_held_out_key: _Keys


class _HeldTokens(TypedDict):
    trained_tokens: _Count
    held_out_tokens: _Count
    trained_start: str | None
    held_out_start: str | None
    held_out_sha256: str | None
    held_out_passage: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")] | None


class _WithHeldRecords(TypedDict):
    sources: NotRequired[list[_HeldRecords]]
    val_sources: NotRequired[list[_HeldRecords]]


class _WithHeldTokens(TypedDict):
    sources: NotRequired[list[_HeldTokens]]
    val_sources: NotRequired[list[_HeldTokens]]


class _WithStream(_WithHeldTokens):
    stream: dict[str, Any]


# What the sections of a manifest must also hold if it has that setting.
_SECTIONS_BY_SETTING: dict[str, dict[str, type]] = {
    "model": {"inputs": _BaseModel, "settings": _BaseModel},
    "revision": {"inputs": _BaseModel, "settings": _BaseModel},
    "n_layer": {"settings": _WithTokenizer, "inputs": _WithHeldTokens},
    "warmup_ratio": {"inputs": _WithHeldRecords},
    "segment_tokens": {"inputs": _WithStream},
}


class SampledAnswer(TypedDict):
    ids: list[_Count]  # with its end token
    advantage: float
    copies: _Positive  # how often it was sampled
    # Of each token: under the weights that sampled it, and under the reference's.
    old_log_probs: NotRequired[list[float]]
    reference_log_probs: NotRequired[list[float]]


class SampledGroup(TypedDict):
    prompt: list[_Count]
    answers: list[SampledAnswer]


class Rollout(TypedDict):
    """A batch of scored answers. Its groups have only those whose gradient is not zero."""

    groups: list[SampledGroup]
    divisor: _Positive  # of the summed loss
    tokens: _Count
    has_signal: bool
    metrics: dict[str, float | None]


class _Progress(TypedDict):
    step: _Count
    tokens: _Count
    is_reported: bool
    metrics: NotRequired[_Scores]
    scores: NotRequired[_Scores]
    initial_scores: NotRequired[_Scores]
    evaluations_without_gain: NotRequired[_Count]
    rollout: NotRequired[Rollout | None]
    steps_without_signal: NotRequired[_Count]


class _State(TypedDict):
    progress: _Progress
    run: dict[str, Any]


class _Reading(TypedDict):
    step: _Count
    time: str
    sample: NotRequired[str]
    answers: NotRequired[list[tuple[str, str, str]]]  # a prompt, its reference and the answer
    # A prompt, and the answers to it with the highest and the lowest reward, each with that.
    contrast: NotRequired[tuple[str, str, _Finite, str, _Finite]]


class CheckpointMarker(TypedDict):
    keep: bool
    files: dict[str, str]


class BestRecord(TypedDict):
    step: _Count
    val_loss: _Finite
    validation_key: str
    metrics: NotRequired[_Scores]
    files: list[_Name]


class SegmentRecord(TypedDict):
    step: _Count
    files: list[_Name]


class WeightsRecord(TypedDict):
    files: list[_Name]
    weights_sha256: str


class TrackerBookmark(TypedDict):
    curve: str
    step: int
    origins: int


class EventLine(TypedDict):
    step: _Count
    time: str
    event: str
    reason: str


class MetricsLine(TypedDict):
    step: _Positive
    loss: _Measure
    learning_rate: _Measure
    grad_norm: _Measure
    tokens: _Measure


def find_problem(value: object, schema: object, path: str = "") -> str | None:
    """Check a value against a type. `path` is where the value lies in its file."""
    try:
        msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        # msgspec's own words would quote a whole value or our regular expression.
        if inner := re.search(r" - at `\$(\S*)`\Z", str(error)):
            path += inner[1]
        if missing := re.match(r"Object missing required field `(\w+)`", str(error)):
            return f"lacks {f'{path}.{missing[1]}'.lstrip('.')}"
        return f"has an invalid value for {path.lstrip('.')}"
    except UnicodeEncodeError as error:  # a lone surrogate in a key, or in place of a number
        return f"has {error.object[:40]!a}, which is not valid Unicode"
    return None


def manifest_problem(run: dict[str, Any]) -> str | None:
    """Check run.json, or a checkpoint's copy of it."""
    if problem := find_problem(run, _Manifest) or _other_keys_problem(
        run["environment"], _Environment, str | int | None, "environment"
    ):
        return problem
    for setting, sections in _SECTIONS_BY_SETTING.items():
        for name, schema in sections.items():
            if setting in run["settings"] and (problem := find_problem(run[name], schema, name)):
                return problem
    for flag, key in (("data", "sources"), ("val_data", "val_sources")):
        given = run["settings"][flag] or []
        count = 1 if isinstance(given, str) else len(given)
        if key in run["inputs"] and len(run["inputs"][key]) != count:
            return f"has an invalid value for inputs.{key}"
    return "lacks result" if run["status"] == "finished" and run["result"] is None else None


def state_problem(state: dict[str, Any]) -> str | None:
    """Check a checkpoint's state.json, apart from the manifest in it."""
    return find_problem(state, _State) or _other_keys_problem(
        state["progress"], _Progress, _Measure, "progress"
    )


def reading_problem(line: dict[str, Any]) -> str | None:
    """Check a line of .readings.jsonl."""
    return find_problem(line, _Reading) or _other_keys_problem(line, _Reading, _Measure)


def _other_keys_problem(
    content: dict[str, Any], schema: type, value_type: object, path: str = ""
) -> str | None:
    """Check the keys that the schema does not name, for which msgspec takes no type."""
    for key, value in content.items():
        if key not in schema.__annotations__ and (
            problem := find_problem(value, value_type, f"{path}.{key[:40]}")
        ):
            return problem
    return None
