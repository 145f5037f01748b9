"""The names of other trainers, as flags and as keys."""

import pytest
import yaml

from trainer.cli.pipeline_command import pipeline_command
from trainer.errors import InputError
from trainer.pipelines.registry import PIPELINES
from trainer.settings.catalogue import read_catalogue
from trainer.settings.familiar.translation import accepted_by
from trainer.settings.layers import resolve
from trainer.settings.records import InspectSettings
from trainer.settings.sweep import SweepSettings


def with_dashes(word):
    return word.replace("_", "-")


def settings_of(line):
    name, *words = line.split()
    pipeline, found = PIPELINES[name], []
    command = pipeline_command(pipeline, found.append)
    with command.make_context(name, words, token_normalize_func=with_dashes) as context:
        command.invoke(context)
    return resolve(name, pipeline.settings, found[0]).settings


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "c.yaml").write_text(text)
        return path

    return write


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("sft --num_train_epochs 2.0 --max-length=64", "sft --epochs 2 --seq-len 64"),
        ("sft --model_name_or_path m --output_dir o", "sft --model m --out o"),
        ("gpt --bf16", "gpt --dtype bfloat16"),
        ("gpt --bf16 True --fp16 False", "gpt --dtype bfloat16"),
        ("gpt --bf16=false --fp16=true", "gpt --dtype float16"),
        ("gpt --no_bf16", "gpt --dtype float32"),
        ("lora --bf16 lora", "lora --adapter lora --dtype bfloat16"),
        ("sft --system --bf16", "sft --system=--bf16"),
        ("sft --gradient_checkpointing True", "sft --gradient-checkpointing"),
        ("lora --lora_target_modules a b --use_peft", "lora --target-modules a,b"),
        ('lora --lora_target_modules=["a","b"]', "lora --target-modules a,b"),
        ("gpt --optimizer adamw_torch", "gpt --optimizer adamw"),
        ("dpo --use_peft False", "dpo --tune full"),
        ("sft --eval_steps 0.25 --max_steps 10", "sft --eval-interval 3 --max-steps 10"),
        ("sft --max_steps -1 --warmup_steps 0.2", "sft --warmup-ratio 0.2"),
        ("gpt --lr_scheduler_type linear", "gpt --schedule linear --min-lr 0"),
        ("sft --lr_scheduler_type constant", "sft --schedule constant --warmup-steps 0"),
        ("sft --dataset_name a/b --dataset_config c", "sft --data hf:a/b:c"),
        ("sft --per_device_train_batch_size 4", "sft --batch-size 4 --grad-accum 1"),
        (
            "sft --per_device_train_batch_size 4 --gradient_accumulation_steps 3 --processes 2",
            "sft --batch-size 8 --grad-accum 3 --processes 2",
        ),
    ],
)
def test_their_flags_give_the_settings_of_ours(theirs, ours):
    assert settings_of(theirs) == settings_of(ours)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft --per_device_train_batch_size 4 --processes auto", "for all GPUs together"),
        ("grpo --per_device_train_batch_size 4", "counts prompts"),
        ("continual --num_train_epochs 2", "each segment"),
        ("sft --eval_steps 0.1", "needs max_steps"),
        ("sft --num_train_epochs 0.5", "Epochs are whole"),
        ("sft --lr_scheduler_type polynomial", "nearest is --schedule cosine"),
        ("sft --packing --use_liger_kernel", "(?s)counts records.*liger-kernel is not needed"),
        ("sft --lora_r 4", "`trainer lora`"),
        ("sft --bf16 --fp16", "disagree"),
        ("sft --epochs 2 --num_train_epochs 3", "disagree"),
        ("sft --max_length x", "--max-length must be a whole number"),
        ("sft --eval_stesp 3", "Did you mean --eval-steps"),
    ],
)
def test_what_differs_is_refused_with_what_to_write(line, message):
    with pytest.raises(InputError, match=message):
        settings_of(line)


@pytest.mark.parametrize("flag", ["--min-steps", "--beta3", "--decay-steps", "--hub_token=secret"])
def test_no_other_setting_is_suggested_by_spelling_nor_a_secret_shown(trainer, flag):
    said = trainer("sft", flag, status=2).err
    assert ("Did you mean" in said, "=secret" in said) == (False, False)


def test_a_flag_overrides_a_key_under_either_name(config):
    path = config("num_train_epochs: 2\nseq_len: 9\nfp16: true\nmax_steps: 5")
    got = settings_of(f"sft --config {path} --epochs 4 --max_length 7 --fp16=false --max_steps=-1")
    assert (got.epochs, got.seq_len, got.dtype, got.max_steps) == (4, 7, "auto", None)


def test_all_bad_keys_are_reported_at_once(trainer, config):
    path = config("base_model: m\nadapter: lora\ndatasets: [{path: a}]\nsede: 1\nsequence_len: 9")
    said = trainer("lora", "--config", path, status=2).err
    for part in ("line 1:", "not a method", "line 3:", "Did you mean seed", "trainer convert"):
        assert part in said
    assert "line 5" not in said


def test_a_config_may_still_name_an_adapter_lora(config):
    assert settings_of(f"lora --config {config('adapter: lora')}").adapter == "lora"


def test_a_catalogue_cannot_set_the_output_by_a_familiar_name(config, tmp_path):
    schema = PIPELINES["lora"].settings
    entry = read_catalogue(config("a: {output_dir: elsewhere}"), tmp_path, schema)["a"]
    with pytest.raises(InputError, match="output_dir is not a setting"):
        resolve("lora", schema, {}, (), entry.settings)


def test_a_tool_reads_the_familiar_keys_of_its_pipelines_config(config):
    path = config("model_name_or_path: m\nnum_train_epochs: 2\nbf16: true")
    assert resolve("inspect", InspectSettings, {"config": str(path)}).settings.model == "m"


def test_a_job_gets_our_names_and_a_batch_for_all_its_gpus(trainer):
    job = ["k8s", "sft", "--image=a/trainer:cuda-datacenter", "--gpus=2", "--bf16", "True"]
    job += ["--per_device_train_batch_size", "4"]
    assert "Add --processes 2" in trainer(*job, status=2).err
    [*_, made] = yaml.safe_load_all(trainer(*job, "--processes=2").out)
    args = made["spec"]["template"]["spec"]["containers"][0]["args"]
    assert {"--batch-size=8", "--dtype=bfloat16"} <= set(args)


def test_a_sweep_varies_a_familiar_name():
    sweep = SweepSettings(vary=["num-train-epochs=1,2"])
    runs = sweep.combinations(PIPELINES["sft"].settings, {})
    assert list(runs.values()) == [{"num_train_epochs": "1"}, {"num_train_epochs": "2"}]


def test_help_does_not_list_them(trainer):
    assert "bf16" in accepted_by(PIPELINES["lora"].settings.declarations())
    assert "--bf16" not in trainer("lora", "--help").out
