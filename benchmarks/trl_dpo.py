"""The peer: TRL's DPOTrainer for one epoch of LoRA. Prints its seconds and its mean loss.

python trl_dpo.py MODEL PAIRS.jsonl '{"per_device_train_batch_size": 1}'
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer


class TimedTrainer(DPOTrainer):
    reference_seconds = 0.0

    def _precompute_ref_logps(self, *arguments: object) -> object:
        started = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds += time.perf_counter() - started
        return dataset


def main(model: str, rows: str, options: str) -> None:
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    pairs = Dataset.from_list(list(map(json.loads, Path(rows).read_text().splitlines())))
    with tempfile.TemporaryDirectory() as out:
        config = DPOConfig(
            out,
            model_init_kwargs={"dtype": torch.float32},
            num_train_epochs=1,
            lr_scheduler_type="constant",
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **json.loads(options),
        )
        trainer = TimedTrainer(model, args=config, train_dataset=pairs, peft_config=adapter)
        before, started = trainer.reference_seconds, time.perf_counter()
        loss = trainer.train().training_loss
    print(json.dumps({"seconds": before + time.perf_counter() - started, "loss": loss}))


if __name__ == "__main__":
    main(*sys.argv[1:])
