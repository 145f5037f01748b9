"""`trainer convert`, on files written here in the manner of each project."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from trainer.errors import InputError
from trainer.pipelines.registry import PIPELINES
from trainer.settings.convert import ConvertSettings
from trainer.settings.layers import resolve
from trainer.tools.convert.conversion import convert
from trainer.tools.convert.rendering import as_yaml
from trainer.tools.convert.shared import FILE_RULES

AXOLOTL = """
base_model: harbour/base
adapter: qlora
load_in_4bit: true
lora_r: 4
lora_target_linear: true
datasets:
  - {path: harbour/logs, name: north, split: day, type: chat_template, shards: 2}
  - {path: tides.csv, type: {field_instruction: port, field_output: tide}}
micro_batch_size: 3
gradient_accumulation_steps: 5
sample_packing: true
flash_attention: true
wandb_name:
hf_token: hf_secret
own_password: hf_secret
"""
FACTORY = "model_name_or_path: m\nstage: DPO\npref_loss: simpo\nlora_rank: 4\ndataset: tides,lost\n"
TRL = "model_name_or_path: m\ndataset_name: harbour/logs\n"
OPTIONS = resolve("convert", ConvertSettings, {}).settings


@pytest.fixture
def converted(trainer, tmp_path, monkeypatch):
    """Convert a text, and resolve the result by the command that comes with it."""
    monkeypatch.chdir(tmp_path)

    def call(text, *flags):
        Path("theirs.yml").write_text(text)
        facts = json.loads(trainer("convert", "theirs.yml", "--out=my $x", "--json", *flags).out)
        _, name, _, config = shlex.split(facts["command"])
        resolved = resolve(name, PIPELINES[name].settings, {"config": config})
        assert resolved.unused() == []
        return facts, resolved.settings, {key["key"]: key["fate"] for key in facts["keys"]}

    return call


def test_an_axolotl_file_keeps_its_recipe_and_hides_its_secrets(converted):
    facts, ours, fates = converted(AXOLOTL, "--gpus=2")
    assert (facts["pipeline"], ours.model, ours.adapter) == ("lora", "harbour/base", None)
    assert (ours.rank, ours.quantize_base, ours.sequences_per_step) == (4, "nf4", 30)
    assert (ours.epochs, ours.val_fraction, ours.processes) == (1, 0, 2)
    table = {"path": "tides.csv", "prompt_field": "port", "response_field": "tide"}
    assert ours.data == ["hf:harbour/logs:north:day", table]
    keys = ("sample_packing", "datasets[0].shards", "flash_attention", "wandb_name", "hf_token")
    assert [fates[key] for key in keys] == ["differs", "differs", "automatic", "empty", "no_equal"]
    assert "hf_secret" not in json.dumps(facts)


def test_llama_factorys_data_is_looked_up_in_its_index(converted, tmp_path):
    (tmp_path / "data").mkdir()
    index = {"tides": {"file_name": "t.jsonl", "columns": {"prompt": "port"}}}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(index, indent="\t"))
    facts, ours, fates = converted(FACTORY)
    assert ours.data == [{"path": "data/t.jsonl", "prompt_field": "port"}, "data/lost.json"]
    assert (facts["pipeline"], ours.tune, ours.loss, ours.beta) == ("dpo", "lora", "simpo", 0.1)
    assert (ours.alpha, ours.seq_len, fates["dataset"]) == (8, 2048, "differs")


def test_what_a_trl_file_leaves_out_is_written_as_trl_has_it(converted):
    facts, ours, _ = converted(TRL + 'chat_template: "{{ a }}\\r\\n"')
    assert (facts["pipeline"], ours.learning_rate, ours.schedule) == ("sft", 2e-5, "linear")
    assert (ours.sequences_per_step, ours.warmup_ratio, ours.train_on) == (8, 0, "all")
    assert Path(ours.chat_template).read_bytes() == b"{{ a }}\r\n"


def test_a_trl_file_with_a_beta_tunes_all_weights_on_preferences(converted):
    facts, ours, _ = converted(TRL + "beta: 0.3\neval_strategy: steps")
    assert (facts["pipeline"], ours.tune, ours.epochs) == ("dpo", "full", 3)
    assert ours.val_data == "hf:harbour/logs::test"


def test_it_replaces_no_file(trainer, tmp_path):
    (path := tmp_path / "a.yaml").write_text(TRL)
    assert "exists already" in trainer("convert", path, "--out", path, status=2).err
    assert path.read_text() == TRL


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "does not hold settings"),
        ("a: [", "not valid YAML"),
        ("epochs: 2", "does not look like"),
        ("a: &a [*a]", "nested too deeply"),
        ("model_name_or_path: m", "names no data"),
        (TRL + "learning_rate: fast", "learning_rate must be a number"),
        ("base_model: m\ndatasets: [{path: 'https://me:hf_secret@a/b'}]", "Download it"),
        (TRL + "stage: ppo", "its method is 'ppo'"),
        ("base_model: m\ndatasets: [a]", "datasets[0] must hold keys"),
        (TRL + "output_dir: s3://me:hf_secret@b/c", "output_dir must be"),
    ],
)
def test_a_bad_file_is_refused_in_words(trainer, tmp_path, text, message):
    (path := tmp_path / "a.yaml").write_text(text)
    said = trainer("convert", path, status=2).err
    assert (message in said, "hf_secret" in said) == (True, False)


TEXTS = st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=8)
VALUES = st.sampled_from([None, True, False, 2, 0.5, -1, "no", ["a"], {"a": 1}]) | TEXTS


@seed(27)
@settings(max_examples=80)
@given(
    st.sampled_from([AXOLOTL, FACTORY, TRL]),
    st.dictionaries(st.sampled_from(sorted(FILE_RULES)) | TEXTS, VALUES, max_size=3),
    TEXTS | st.sampled_from(["null", "a: b", "# c", "x\nout: y", "\x85"]),
)
def test_any_file_is_refused_or_gives_valid_settings_and_names_every_key(
    tmp_path, base, more, folder
):
    theirs = yaml.safe_load(base) | more | {"output_dir": (folder := f"o{folder}".strip("\0"))}
    (path := tmp_path / "a.yaml").write_text(yaml.safe_dump(theirs))
    try:
        conversion = convert(path, OPTIONS, None)
    except InputError:
        assert more or "\0" in folder
        return
    named = [*conversion.account]
    assert [key for key in theirs if not any(own.startswith(key) for own in named)] == []
    path.write_text(as_yaml(conversion, folder), encoding="utf-8")
    schema = PIPELINES[conversion.pipeline].settings
    assert resolve(conversion.pipeline, schema, {"config": str(path)}).settings.out == folder
