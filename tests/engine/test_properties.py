"""What must hold for any settings, any number of processes and any state."""

import dataclasses
import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import ROOT, flip_a_byte
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.batch import IGNORED, MicroBatching
from trainer.data.records.examples import STARTS_ROW, TRAINED, Examples, Report
from trainer.data.records.mix import RecordMix
from trainer.data.records.selection import Selection
from trainer.data.tokens.windows import Windows
from trainer.pipelines.registry import PIPELINES
from trainer.runs.checkpoints import OPTIMIZER, WEIGHTS, Checkpoints, Progress, Saving
from trainer.runs.folder import RunFolder
from trainer.settings import files
from trainer.settings.declare import variable
from trainer.settings.layers import resolve, resolve_recorded

TEXTS = {
    "seed": st.integers(0, 2**63 - 1).map(str),
    "batch_size": st.integers(1, 64).map(str),
    "weight_decay": st.floats(0, 10).map(repr),
    "learning_rate": st.floats(0.1, 1).map("{:e}".format),
    "gradient_checkpointing": st.sampled_from(["true", "false", "yes", "off", "1"]),
    "tokens_per_pass": st.sampled_from(["auto", "64"]),
    "max_time": st.sampled_from(["90", "7h30m"]),
}
LAYER = st.fixed_dictionaries({}, optional=TEXTS)


@given(st.sampled_from(list(PIPELINES)), LAYER, LAYER, LAYER, st.data())
def test_each_setting_comes_from_its_highest_layer_and_survives_a_manifest(
    tmp_path, pipeline, config, variables, flags, data
):
    schema = PIPELINES[pipeline].settings
    below = {"preset": data.draw(st.sampled_from(sorted(files.presets(pipeline))))}
    below["hardware"] = data.draw(st.sampled_from(sorted(files.hardware_profiles())))
    below["seq_len"] = "64"  # a run settles it before it is recorded
    path = tmp_path / "c.yaml"
    path.write_text("".join(f"{name}: {text}\n" for name, text in config.items()))
    with pytest.MonkeyPatch.context() as patch:
        for name, text in variables.items():
            patch.setenv(variable(name), text)
        layered = resolve(pipeline, schema, below | flags | {"config": str(path)}).settings
    flat = resolve(pipeline, schema, below | config | variables | flags).settings
    assert dataclasses.replace(layered, config=None) == flat
    assert resolve_recorded(pipeline, schema, flat.as_dict()).settings == flat


def shares(processes):
    return [slice(rank, None, processes) for rank in range(processes)]


@given(
    st.lists(st.lists(st.booleans(), min_size=1, max_size=9).filter(any), min_size=1, max_size=30),
    *[st.integers(1, 9)] * 2,
    st.integers(1, 40),
    st.integers(0, 2**32),
)
def test_an_epoch_trains_each_marked_token_of_each_row_once_at_any_process_count(
    masks, per_step, processes, micro_batch_tokens, seed
):
    trained = np.concatenate([[False, *mask] for mask in masks])
    ends = np.cumsum([1 + len(mask) for mask in masks], dtype=np.uint64)
    tokens = np.arange(len(trained), dtype=np.uint32)  # so that each id is one place
    tokens[trained] |= TRAINED
    tokens[np.insert(ends, 0, 0)[:-1]] |= STARTS_ROW
    rows = Selection(Examples(Report(), ends, ends, tokens), np.arange(len(masks)))

    def targets(step, processes, micro_batch_tokens):
        found = []
        for share in shares(processes):
            for batch in RecordMix([rows]).batches(
                step, per_step, seed, MicroBatching(micro_batch_tokens, share)
            ):
                is_trained = batch.targets != IGNORED
                assert (batch.targets == batch.inputs + 1)[is_trained].all()
                found += batch.targets[is_trained].tolist()
        return sorted(found)

    steps = range(1, -(-len(masks) // per_step) + 1)
    by_step = [targets(step, processes, micro_batch_tokens) for step in steps]
    assert by_step == [targets(step, 1, 10**6) for step in steps]
    assert sorted(itertools.chain(*by_step)) == np.flatnonzero(trained).tolist()


@given(st.integers(10, 300), *[st.integers(1, 9)] * 3, st.integers(0, 2**32))
def test_an_epoch_over_a_stream_trains_each_token_once_at_any_process_count(
    size, length, per_step, processes, seed
):
    windows, seen = Windows(np.arange(size, dtype=np.uint16), length), Counter()
    for first in range(0, -(-(size - 1) // length), per_step):
        starts = windows.tiling_starts(first, per_step, seed)
        for share in shares(processes):
            for batch in windows.batches(starts, 2 * length, share):
                seen.update(batch.targets.ravel().tolist())
    assert seen == Counter(range(1, size))


MEASURES = st.floats(allow_nan=False, allow_infinity=False)
PROGRESS = st.builds(
    Progress,
    step=st.integers(0, 10**9),
    tokens=st.integers(0, 2**62),
    loss=st.none() | MEASURES,
    learning_rate=MEASURES,
    epoch_loss_sum=MEASURES,
    loss_scale=st.none() | MEASURES,
    is_reported=st.booleans(),
)


@given(
    st.lists(PROGRESS, min_size=2, max_size=3, unique_by=lambda progress: progress.step), st.data()
)
def test_a_checkpoint_comes_back_exactly_or_gives_way_to_the_one_before(tmp_path, saves, data):
    run = RunFolder(ROOT / "tests/fixtures/format-1/gpt-stopped").read_manifest()
    run.settings["out"] = data.draw(st.text())
    shutil.rmtree(tmp_path / "checkpoints", ignore_errors=True)
    checkpoints, content = Checkpoints(tmp_path / "checkpoints"), data.draw(st.binary(min_size=1))

    def write(folder):
        for name in (WEIGHTS, OPTIMIZER):
            (folder / name).write_bytes(content)
        return Saving()

    for progress in saves:
        checkpoints.save(progress, run, write, keep=False)
    saves.sort(key=lambda progress: -progress.step)
    found = list(checkpoints.intact())
    assert [(checkpoint.progress, checkpoint.manifest) for checkpoint in found] == [
        (progress, run) for progress in saves
    ]
    flip_a_byte(data.draw(st.sampled_from(sorted(found[0].path.iterdir()))))
    assert next(checkpoints.intact()).progress == saves[1]
