"""The types that llama.cpp's `llama-quantize` writes, from an f16 file of ours."""

import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from trainer.errors import InputError, TrainerError
from trainer.export.destination import Destination
from trainer.export.gguf.file import GgufFile
from trainer.host.limits import usable_cores
from trainer.runs.folder import unquantized_name
from trainer.settings.weight_types import LLAMA_CPP_TYPES

PROGRAM = "llama-quantize"
_SUPER_BLOCK = 256  # the k-quants and iq4_xs store a row in blocks of this many weights
_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


def own_type(quantize: str) -> str:
    """The type in which we write the weights: that one, or the input of llama-quantize."""
    return "f16" if quantize in LLAMA_CPP_TYPES else quantize


def require_quantizer(quantize: str) -> None:
    """Refuse a type that needs llama-quantize, if that is missing or does not start."""
    if quantize not in LLAMA_CPP_TYPES:
        return
    remedy = (
        "Install llama.cpp (conda install -c conda-forge llama.cpp, or brew install llama.cpp) and "
        "put its programs on PATH. Or choose --quantize q4_0 or q8_0, which need nothing more."
    )
    if not (program := shutil.which(PROGRAM)):
        raise InputError(f"--quantize {quantize} needs {PROGRAM}, which is not on PATH.", remedy)
    try:
        usage = subprocess.run(  # its status is 1 even so
            [program, "--help"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{program} does not run: {error}", remedy) from None
    if quantize.upper().encode() not in (usage.stdout + usage.stderr).split():
        said = f" It says: {_cause(usage.stderr)}" if usage.stderr.strip() else ""
        raise InputError(f"{program} does not offer {quantize}.{said}", remedy)


def write_as(quantize: str, file: GgufFile, destination: Destination, name: str) -> None:
    """Write a file that was described in `own_type(quantize)`."""
    if quantize not in LLAMA_CPP_TYPES:
        file.write(destination, name)
        return
    _warn_of_fallbacks(file, quantize)
    target = destination.begin(name)
    with destination.temporary(unquantized_name(name)) as source:
        file.write(destination, unquantized_name(name))
        with destination.written_by_another(name, f"Quantizing to {quantize}"):
            _quantize(source, target, quantize, destination)


def _quantize(source: Path, target: Path, quantize: str, destination: Destination) -> None:
    command = [PROGRAM, source.absolute(), target.absolute(), quantize.upper(), str(usable_cores())]
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [*map(str, command)], stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as child,
    ):
        try:
            while not _has_ended(child):
                destination.check()
        finally:
            child.kill()
        if child.returncode < 0:  # Ctrl+C reaches it too, perhaps before it reaches us
            destination.check(after_seconds=_POLL_SECONDS)
        if child.returncode:
            output.seek(max(0, output.seek(0, os.SEEK_END) - 4000))
            cause = _cause(output.read()) if child.returncode > 0 else "it was killed"
            raise TrainerError(
                f"{PROGRAM} has failed: {cause}",
                "Check the free disk space and memory, or choose --quantize q4_0 or q8_0.",
            )


def _has_ended(child: "subprocess.Popen[bytes]") -> bool:
    try:
        child.wait(_POLL_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True


def _cause(output: bytes) -> str:
    """The line that says what went wrong. Those after it say only that something did."""
    lines = output.decode(errors="replace").strip().splitlines() or ["it gave no reason"]
    return next((line for line in lines if "failed" in line), lines[-1]).strip()[-300:]


def _warn_of_fallbacks(file: GgufFile, quantize: str) -> None:
    matrices = [entry for entry in file.entries if len(entry.shape) > 1]
    unfit = [entry for entry in matrices if entry.shape[-1] % _SUPER_BLOCK]
    if unfit and ("_k" in quantize or quantize == "iq4_xs"):
        log.warning(
            "%s needs rows whose length is divisible by %d. %d of %d matrices have others, and "
            "llama-quantize gives those another type, usually a larger one.",
            quantize,
            _SUPER_BLOCK,
            len(unfit),
            len(matrices),
        )
