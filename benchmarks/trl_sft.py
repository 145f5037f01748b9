"""The peer: TRL's SFTTrainer for one epoch. Prints the seconds spent in steps, and the losses.

python trl_sft.py sft|lora MODEL CHATS.jsonl '{"per_device_train_batch_size": 1}'
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class StepClock(TrainerCallback):
    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.seconds -= time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += time.perf_counter()


def main(pipeline: str, model: str, rows: str, options: str) -> None:
    settings = json.loads(options)
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    chats = list(map(json.loads, Path(rows).read_text().splitlines()))
    clock = StepClock()
    with tempfile.TemporaryDirectory() as out:
        config = SFTConfig(
            out,
            model_init_kwargs={"dtype": torch.float32},
            assistant_only_loss=True,
            max_length=512,
            num_train_epochs=1,
            learning_rate=2e-4 if pipeline == "lora" else 5e-6,
            lr_scheduler_type="constant",
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        result = SFTTrainer(
            model,
            config,
            train_dataset=Dataset.from_list(chats),
            callbacks=[clock],
            peft_config=adapter if pipeline == "lora" else None,
        ).train()
    print(json.dumps({"seconds": clock.seconds, "loss": result.training_loss}))


if __name__ == "__main__":
    main(*sys.argv[1:])
