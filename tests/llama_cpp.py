"""llama.cpp's programs, as the judge of what we export."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from helpers import program

# Its defaults keep keys and values in float16.
_EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "1"]


def _run(name, *args):
    done = subprocess.run(
        [program(name), *map(str, args)], stdin=subprocess.DEVNULL, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def _options(model, prompt, adapter):
    lora = ["--lora", adapter] if adapter else []
    return ["--model", model, *lora, "--prompt", prompt, "--no-escape", "--no-warmup", *_EXACT]


def tokenize(model, text):
    return json.loads(
        _run("llama-tokenize", "-m", model, "-p", text, "--ids", "--no-escape", "--log-disable")
    )


def last_logits(model, prompt, adapter=None):
    """The prompt's ids, and the logits after it."""
    with tempfile.TemporaryDirectory() as folder:
        saving = ["--save-logits", "--logits-output-dir", folder, "--ctx-size", 256]
        _run("llama-debug", *_options(model, prompt, adapter), *saving)
        stem = Path(folder, f"llamacpp-{Path(model).stem}")
        return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def greedy(model, prompt, tokens, adapter=None, chat=False):
    mode = ["--jinja", "--conversation", "--single-turn"] if chat else ["--no-conversation"]
    sampling = ["--temp", 0, "--predict", tokens, "--ctx-size", 256, "--no-display-prompt"]
    text = _run("llama-completion", *_options(model, prompt, adapter), *mode, *sampling)
    return text.removesuffix("\n\n").removesuffix(" [end of text]\n")
