"""A run in llama.cpp: whether it writes what `trainer sample` does, and what quantising costs.

llama.cpp's programs must be on PATH.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import TRAINER, measure

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import llama_cpp

TOKENS = 60


def export(source: object, path: Path, *flags: str) -> Path:
    measure(*TRAINER, "export", source, f"--out={path}", *flags)
    return path


def compare_text(run: Path, prompts: list[str], work: Path) -> None:
    manifest = json.loads((run / "run.json").read_text())
    model, adapter = export(run, work / "run.gguf", "--quantize=f32"), None
    if manifest["pipeline"] == "lora":
        base = export(manifest["settings"]["model"], work / "base.gguf", "--quantize=f32")
        model, adapter = base, model
    is_chat = manifest["pipeline"] not in ("gpt", "continual")
    for prompt in prompts:
        greedy = ["--temperature=0", f"--max-new-tokens={TOKENS}", "--json"]
        ours = json.loads(measure(*TRAINER, "sample", run, f"--prompt={prompt}", *greedy).output)
        theirs = llama_cpp.greedy(model, prompt, TOKENS, adapter, is_chat)
        is_same = theirs == ours["completion"]
        print("same:" if is_same else f"DIFFERS from {ours['completion']!r}:", repr(theirs))


def compare_perplexity(run: Path, text: Path, context: int, chunks: int, work: Path) -> None:
    exact = None
    for quantize in ("f32", "f16", "bf16", "q8_0", "q4_0"):
        model = export(run, work / f"{quantize}.gguf", "--merge", f"--quantize={quantize}")
        sizes = ["--ctx-size", str(context), "--chunks", str(chunks)]
        command = ["llama-perplexity", "--model", model, "--file", text, *sizes]
        said = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        perplexity = float(re.findall(r"PPL = ([\d.]+)", said)[-1])
        exact = exact or perplexity
        size = model.stat().st_size / 2**20
        print(f"{quantize}: {size:.1f} MiB, {perplexity:.3f} ({perplexity / exact - 1:+.2%})")
        model.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("text", type=Path, help="to measure perplexity on")
    parser.add_argument("--prompts", nargs="+", default=["Who keeps the lighthouse?"])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=40)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare_text(arguments.run, arguments.prompts, Path(folder))
        sizes = arguments.context, arguments.chunks
        compare_perplexity(arguments.run, arguments.text, *sizes, Path(folder))
