"""`trainer doctor`: what this machine offers a run, and what would stand in its way."""

import errno
import os
import platform
import re
import shutil
import tempfile
import threading
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from trainer.errors import InputError, TrainerError
from trainer.host import environment, gpus, image, limits, memory, paging, shared_memory
from trainer.host.faults import explain_fault
from trainer.runs.folder import RunFolder
from trainer.settings.image import image_name
from trainer.settings.sources import paths_of
from trainer.settings.tools import DoctorSettings
from trainer.settings.urls import is_url
from trainer.storage import volumes
from trainer.storage.objects.copies import list_or_find
from trainer.storage.objects.probes import require_conditional_writes
from trainer.storage.objects.store import Store
from trainer.units import counted, format_bytes

_LITTLE_MEMORY, _LITTLE_DISK = 1 << 30, 5 << 30
_CPU_FEATURES = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve")
_HUB_FILE = ("openai-community/gpt2", "config.json")
_HUB_SECONDS = 5.0
_GPUS_IN_A_SERVER = 8


@dataclass(frozen=True)
class Check:
    """One finding about the machine, with a remedy if something is wrong."""

    name: str
    found: str
    facts: dict[str, Any] = field(default_factory=dict)
    status: str = "ok"  # a warning limits or endangers runs, and a problem prevents them
    problem: str | None = None
    remedy: str | None = None

    def warning(self, problem: str, remedy: str, status: str = "warning") -> "Check":
        return Check(self.name, self.found, self.facts, status, problem, remedy)

    def failing(self, error: Exception, status: str = "problem") -> "Check":
        problem, _, remedy = str(error).partition("\n")
        return self.warning(problem, remedy or "Choose another folder.", status)


def examine(settings: DoctorSettings, *, needs_data: bool) -> list[Check]:
    with volumes.cache_folder():  # the libraries need a home
        return [
            _cores(),
            _cpu(),
            _memory(),
            _swap(),
            gpu := _gpus(),
            *(
                _in_store("data", path)
                if is_url(path)
                else _data(Path(path), "problem" if needs_data else "warning")
                for path in paths_of(settings.data)
            ),
            _in_store("output", settings.out)
            if is_url(settings.out)
            else _output(Path(settings.out)),
            _cache(volumes.lasting_cache()),
            _hub(),
            _versions(),
            *([_image(), _shared_memory(len(gpu.facts["cards"]))] if image_name() else []),
        ]


def _cores() -> Check:
    usable, in_all, quota = limits.usable_cores(), os.cpu_count(), limits.cpu_quota()
    limited = "" if quota is None else f"; the container is limited to {quota:g}"
    check = Check(
        "cores",
        f"{usable} for training, of {in_all} logical{limited}",
        {"usable": usable, "logical": in_all, "quota": quota},
    )
    if quota is not None and quota < 1:
        return check.warning(
            "With less than one core, a run is paused again and again.",
            "Raise --cpus, or in Kubernetes resources.limits.cpu.",
        )
    return check


def _cpu() -> Check:
    from trainer.host import devices

    flags = (environment.cpu_fact("flags") or environment.cpu_fact("Features")).split()
    features = [name for name in _CPU_FEATURES if name in flags]
    name = environment.cpu_name()
    found = f"{name}, with {', '.join(features) or 'no wide vector instructions'}"
    types = [dtype for dtype in ("float32", "bfloat16") if devices.is_native("cpu", dtype)]
    rates = {dtype: round(devices.cpu_matrix_rate(dtype=dtype) / 1e9) for dtype in types}
    found += "; " + ", ".join(f"{rate:,} GFLOP/s in {dtype}" for dtype, rate in rates.items())
    check = Check("cpu", found, {"name": name, "features": features, "matrix_gflops": rates})
    if flags and platform.machine() == "x86_64" and "avx2" not in flags:
        return check.warning(
            "Without AVX2 training is several times slower, and --portable is refused.",
            "In a virtual machine, pass the host's CPU type through. An emulator has no remedy.",
        )
    return check


def _memory() -> Check:
    total, limit = psutil.virtual_memory().total, limits.memory_limit()
    usable = memory.available_memory()
    limited = "" if limit is None else f"; the container is limited to {format_bytes(limit)}"
    check = Check(
        "memory",
        f"{format_bytes(usable)} for training, of {format_bytes(total)}{limited}",
        {"usable_bytes": usable, "total_bytes": total, "container_limit_bytes": limit},
    )
    if usable < _LITTLE_MEMORY:
        ways = paging.ways_to_raise()
        return check.warning(
            "The libraries alone take about 400 MiB, which leaves room only for tiny models.",
            ways["container limit" if limit == usable else "memory"],
        )
    return check


def _swap() -> Check:
    swap = psutil.swap_memory()
    size = f"{format_bytes(swap.total)}, {format_bytes(swap.free)} free" if swap.total else "none"
    facts = {"total_bytes": swap.total, "free_bytes": swap.free}
    return Check("swap", f"{size}; training needs none", facts)


def _gpus() -> Check:
    import torch

    from trainer.host import devices

    driver = gpus.driver_version()
    # torch counts cards through NVML, which also sees those that an old driver keeps from CUDA.
    num_gpus = devices.count_gpus() if devices.has_gpu() else 0
    cards = [torch.cuda.get_device_properties(n) for n in range(num_gpus)]
    listed = [
        {
            "name": card.name,
            "memory_bytes": card.total_memory,
            "capability": [card.major, card.minor],
        }
        for card in cards
    ]
    names = [f"{card.name} ({format_bytes(card.total_memory)})" for card in cards]
    check = Check(
        "gpu",
        f"{', '.join(names) or 'none'}; " + (f"driver {driver}" if driver else "no NVIDIA driver"),
        {
            "cards": listed,
            "driver": driver,
            "torch_cuda": torch.version.cuda,
            "shm_free_bytes": shared_memory.free_bytes(),
        },
    )
    if torch.version.cuda is None:
        if driver:
            return check.warning(
                "There is a driver, but this build of PyTorch has no GPU support.",
                gpus.cuda_12_advice() or "Use a CUDA image, or install a CUDA build of torch.",
            )
        return check
    is_needed = (image_name() or "").startswith("cuda")
    try:
        if is_needed or driver:
            devices.choose_device("cuda")
        for card in cards:
            capability = (card.major, card.minor)
            gpus.require_new_enough(card.name, capability, torch.cuda.get_arch_list())
    except InputError as error:
        check.facts["cards"] = []
        return check.failing(error, "problem" if is_needed else "warning")
    if shortage := shared_memory.shortage(num_gpus):
        return check.warning(*shortage)
    return check


def _data(path: Path, if_missing: str) -> Check:
    facts = {"path": str(path), "mounted": volumes.is_mounted(path), "exists": os.path.exists(path)}
    nothing = "There is nothing to train on here.", volumes.data_remedy(path), if_missing
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        count = len(os.listdir(path)) if path.is_dir() else None
    except OSError as error:
        check = Check("data", f"{path}: {error.strerror}", facts)
        if error.errno == errno.ENOENT:
            return check.warning(*nothing)
        remedy = f"Let user {os.getuid()} read it, or run as its owner."
        return check.warning(f"{path} cannot be read.", remedy, "problem")
    content = "a file" if count is None else f"a folder of {counted(count, 'item')}"
    check = Check("data", f"{path}: {_mounted(path)}{content}", facts)
    if count == 0:
        return check.warning(*nothing)
    return check


def _output(path: Path) -> Check:
    try:
        volumes.require_writable(path)
        with tempfile.TemporaryDirectory(
            prefix=".trainer-", dir=volumes.nearest_existing(path)
        ) as trial:
            folder = RunFolder(Path(trial))
            try:
                folder.claim()
            finally:
                folder.lock.release()
    except (InputError, OSError) as error:
        facts = {"path": str(path), "mounted": volumes.is_mounted(path), "writable": False}
        cause = re.sub(r"/\.trainer-\w+", "", str(explain_fault(error) or error))
        return Check("output", f"{path}: unfit for runs", facts).failing(InputError(cause))
    check = _volume("output", path)
    if image_name() and not check.facts["mounted"]:
        return check.warning(
            "It is not a volume, so results go with the container.",
            f'Add -v "$PWD/out:{path.absolute()}" --user "$(id -u):$(id -g)".',
        )
    return check


def _in_store(name: str, url: str) -> Check:
    """Whether data can be read from an object store, or a run be kept there."""
    check = Check(name, f"{url}: in an object store", {"path": url, "mounted": False})
    try:
        store = Store(url)
        if name == "output":
            require_conditional_writes(store, 0)
        else:
            list_or_find(store, 0)
    except TrainerError as error:
        return check.failing(error)
    return check


def _cache(path: Path | None) -> Check:
    if path:
        return _volume("cache", path)
    return Check("cache", "none that lasts", {"path": None}).warning(
        "Each run keeps its own downloads and prepared text, in --out.",
        "Add -v trainer-cache:/cache, writable by this user."
        if image_name()
        else "Set XDG_CACHE_HOME to a writable folder.",
    )


def _volume(name: str, path: Path) -> Check:
    free = volumes.free_bytes(path)
    room = "" if free is None else f", {format_bytes(free)} free"
    check = Check(
        name,
        f"{path}: {_mounted(path)}writable{room}",
        {
            "path": str(path),
            "mounted": volumes.is_mounted(path),
            "writable": True,
            "free_bytes": free,
        },
    )
    if free is not None and free < _LITTLE_DISK:
        return check.warning(
            "That is little: a checkpoint takes 12 bytes a trained parameter, and a download 2.",
            "Free some space, or use another volume. --dry-run says what a run needs.",
        )
    return check


def _mounted(path: Path) -> str:
    return "" if not image_name() else "mounted, " if volumes.is_mounted(path) else "not mounted, "


def _hub() -> Check:
    from huggingface_hub import constants, get_token

    address = re.sub(r"//.*@", "//", constants.ENDPOINT)  # a mirror's may hold a password
    has_token, is_offline = bool(get_token()), constants.HF_HUB_OFFLINE
    failure = "HF_HUB_OFFLINE is set" if is_offline else _ask_hub()
    check = Check(
        "hub",
        f"{address}: {failure or 'reachable'}; {'a' if has_token else 'no'} token",
        {"endpoint": address, "reachable": not failure, "has_token": has_token},
    )
    if failure and not is_offline:
        return check.warning(
            "Models and data must be folders, or in the cache. gpt needs no hub.",
            "Check the network, HTTPS_PROXY, HF_ENDPOINT and HF_TOKEN, or set HF_HUB_OFFLINE=1.",
        )
    return check


def _ask_hub() -> str | None:
    """Try to reach the hub, and return what went wrong, or None.

    It asks on a thread, since no timeout covers a DNS lookup.
    """
    import huggingface_hub as hub

    outcome: list[str | None] = [f"no answer in {_HUB_SECONDS:g} s"]

    def ask() -> None:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(*_HUB_FILE), timeout=_HUB_SECONDS + 1)
            outcome.append(None)
        except Exception as error:  # the client raises many types, whose texts hold addresses
            status = getattr(getattr(error, "response", None), "status_code", None)
            outcome.append(f"it answers HTTP {status}" if status else type(error).__name__)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_HUB_SECONDS)
    return outcome[-1]


def _versions() -> Check:
    packages, compiler = environment.packages(), shutil.which("g++") or shutil.which("gcc")
    versions = {"python": platform.python_version(), **packages}
    where = f"the image {image_name()}; " if image_name() else ""
    check = Check(
        "versions",
        where + ", ".join(f"{name} {version}" for name, version in versions.items()),
        {"image": image_name(), "compiler": compiler, **versions},
    )
    if unmet := _unmet_requirements():
        return check.warning(
            f"It is tested with {', '.join(unmet)}.", "Run `pip install .` in a checkout again."
        )
    return check


def _image() -> Check:
    facts = image.describe_image()
    parts = {
        "digest": facts["image_digest"],
        "source": facts["image_source_sha256"],
        "Debian": facts["debian_snapshot"],
        "added": facts["added_packages"],
    }
    known = [f"{label} {value}" for label, value in parts.items() if value]
    check = Check("image", "; ".join([f"{image_name()} for {platform.machine()}", *known]), facts)
    if facts["image_digest"] and not image.has_digest(facts["image_digest"]):
        return check.warning(
            f"{image.DIGEST_VARIABLE} holds no digest, so it does not name one image for good.",
            "Set it to NAME@sha256:DIGEST.",
        )
    if facts["debian_snapshot"] == image.UNPINNED:
        return check.warning(
            "Its Debian packages came from a mirror, so a later build may differ.",
            "Keep this image, or build from the official base with DEBIAN_PACKAGES unset.",
        )
    return check


def _shared_memory(num_gpus: int) -> Check:
    free = shared_memory.free_bytes()
    room = "no limit" if free is None else f"{format_bytes(free)} free"
    found = f"{shared_memory.FOLDER}: {room}; only runs on several GPUs use it"
    check = Check("shm", found, {"free_bytes": free})
    # The GPU check judges it for the cards that it sees. Without any, the image says what is meant.
    is_for_many = not num_gpus and image_name() == "cuda-datacenter"
    if is_for_many and (shortage := shared_memory.shortage(_GPUS_IN_A_SERVER)):
        return check.warning(*shortage)
    return check


def _unmet_requirements() -> list[str]:
    from packaging.requirements import Requirement

    try:
        needs = [Requirement(line) for line in metadata.requires("trainer-images") or ()]
    except metadata.PackageNotFoundError:  # an image, which its lock vouches for
        return []
    present = environment.packages()
    return [
        str(need)
        for need in needs
        if need.name in present and not need.specifier.contains(present[need.name], True)
    ]
