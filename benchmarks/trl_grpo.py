"""The peer: some steps of TRL's GRPOTrainer with LoRA. Prints the figures of all but the first.

python trl_grpo.py MODEL PROMPTS.jsonl '{"max_steps": 3, "dtype": "float32"}'
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from datasets import Dataset
from peft import LoraConfig
from reward_tasks import arbitrary
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.perf_counter())


def main(model: str, rows: str, options: str) -> None:
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    prompts = Dataset.from_list(list(map(json.loads, Path(rows).read_text().splitlines())))
    settings, clock = json.loads(options), Clock()
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            out,
            model_init_kwargs={"dtype": settings.pop("dtype")},
            lr_scheduler_type="constant",
            use_cpu=True,
            save_strategy="no",
            logging_steps=1,
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        trainer = GRPOTrainer(
            model, arbitrary, config, prompts, callbacks=[clock], peft_config=adapter
        )
        trainer.train()
    lengths = [line.get("completions/mean_length") for line in trainer.state.log_history]
    seconds = (clock.ends[-1] - clock.ends[0]) / (len(clock.ends) - 1)
    print(json.dumps({"seconds": seconds, "answer tokens": mean(filter(None, lengths[1:]))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
