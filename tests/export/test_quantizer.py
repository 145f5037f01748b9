"""--quantize through the real llama-quantize."""

import os
import signal
import subprocess
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import psutil
import pytest
from helpers import contents, manifest, program, spawn, thorough, wait_for
from tiny_models import saved_model

from trainer.settings.weight_types import LLAMA_CPP_TYPES
from trainer.storage.files import sha256_file

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.03}


@pytest.fixture
def folder_on_path(tmp_path, monkeypatch):
    """An empty folder on PATH, which has no llama-quantize elsewhere."""
    (folder := tmp_path / "bin").mkdir()
    real = program("llama-quantize")
    others = [own for own in os.get_exec_path() if not Path(own, "llama-quantize").exists()]
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), *others]))
    return folder, real


@pytest.fixture
def installed(folder_on_path):
    folder, real = folder_on_path
    (folder / "llama-quantize").symlink_to(real)
    return folder / "llama-quantize"


@pytest.fixture
def scripted(folder_on_path):
    """Installs a llama-quantize that has the real help, and otherwise runs a line of shell."""
    folder, real = folder_on_path

    def install(line):
        script = folder / "llama-quantize"
        script.write_text(f'#!/bin/sh\n[ "$1" = --help ] && exec {real} --help\n{line}\n')
        script.chmod(0o755)

    return install


@pytest.fixture
def base(tmp_path):
    saved_model(tmp_path / "base", "llama", **WIDE)
    return tmp_path / "base"


@pytest.mark.parametrize(
    "kind", [kind if kind == "q4_k_m" else thorough(kind) for kind in LLAMA_CPP_TYPES]
)
def test_llama_cpp_loads_the_file_that_it_would_make_itself(
    trainer, installed, base, tmp_path, kind
):
    folder, f16, theirs = tmp_path / "exports", tmp_path / "f16.gguf", tmp_path / "theirs.gguf"
    export = ["export", base, "--quantize", kind.upper(), "--out", f"{folder}/", "--json"]
    result = trainer(*export)
    assert result.json["files"] == os.listdir(folder) == [f"base-{kind}.gguf"]
    assert "divisible" not in result.err
    ours = folder / f"base-{kind}.gguf"
    trainer("export", base, "--out", f16)
    subprocess.run([installed, f16, theirs, kind, "1"], check=True, capture_output=True)
    assert ours.read_bytes() == theirs.read_bytes()
    file_type = gguf.GGUFReader(ours).fields["general.file_type"].contents()
    assert gguf.LlamaFileType(file_type).name == f"MOSTLY_{kind.upper()}"
    logits = [llama_cpp.last_logits(file, "the cat sat")[1] for file in (ours, f16)]
    assert np.corrcoef(*logits)[0, 1] > (0.95 if LLAMA_CPP_TYPES[kind] > 4.4 else 0.7)

    trainer(*export)  # a retry
    ours.write_bytes(f16.read_bytes())
    assert "--overwrite" in trainer(*export, status=2).err
    assert os.listdir(folder) == [ours.name]


@pytest.mark.parametrize("arch", ["modern", thorough("gpt2")])
def test_a_run_needs_the_program_before_step_1_and_no_longer_once_it_has_exported(
    gpt, out, folder_on_path, arch
):
    folder, real = folder_on_path
    settings = {"export": "gguf", "quantize": "q4_k_m", "n_embd": 32, "arch": arch}
    for export in ("gguf", "auto"):
        assert "on PATH" in gpt(**settings | {"export": export}, status=2).err
    assert not (out / "metrics.jsonl").exists()
    gpt(**settings | {"quantize": "q4_0"})
    assert "on PATH" in gpt(**settings, status=2).err

    (folder / "llama-quantize").symlink_to(real)
    assert "divisible by 256" in gpt(**settings).err
    file = out / "out-q4_k_m.gguf"
    assert manifest(out)["result"]["exports"]["q4_k_m"]["sha256"] == sha256_file(file)
    assert np.isfinite(llama_cpp.last_logits(file, "the cat")[1]).all()
    (folder / "llama-quantize").unlink()
    gpt(**settings)
    (out / ".out-q4_k_m.gguf.f16.partial").write_text("as a kill leaves it")
    gpt("--overwrite")
    assert not list(out.glob("*gguf*"))


def test_a_failure_gives_its_cause_and_leaves_nothing(trainer, scripted, base, tmp_path):
    export = ["export", base, "--quantize=q6_k", "--out", tmp_path / "exports/model.gguf"]
    scripted('echo half > "$2"; echo "failed to quantize: no room" >&2; echo the end; exit 1')
    before = contents(tmp_path)
    assert "no room" in trainer(*export, status=1).err
    assert contents(tmp_path) == before
    (tmp_path / "bin/llama-quantize").write_text("#!/bin/sh\necho no libllama.so >&2; exit 127")
    assert "no libllama.so" in trainer(*export, status=2).err
    assert "goes with --format gguf" in trainer(*export, "--format=hf", status=2).err


@pytest.mark.cluster
def test_a_signal_ends_the_program_and_leaves_nothing(scripted, base, tmp_path):
    noted, folder = tmp_path / "pid", tmp_path / "exports"
    scripted(f'echo half > "$2"; echo $$ > {noted}.new; mv {noted}.new {noted}; exec sleep 100')
    with spawn("export", base, "--quantize=q4_k_m", "--out", folder / "model.gguf") as process:
        wait_for(noted.exists, process)
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 75
    assert not psutil.pid_exists(int(noted.read_text()))
    assert not folder.exists()
