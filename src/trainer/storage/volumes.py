"""Where the program may write, and what to tell a user whose volumes are wrong."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.errors import InputError
from trainer.host.faults import explain_fault
from trainer.settings.image import image_name
from trainer.storage import ephemeral
from trainer.storage.claims import require_claim

RUN_CACHE = ".cache"
PREPARED, HASHES, INT8, STORES = "prepared", "hashes", "int8", "stores"
_PARTS = (PREPARED, HASHES, INT8, STORES, "tmp", "huggingface", "inductor", "triton")


def require_writable(folder: Path, flag: str = "--out") -> None:
    """Refuse a folder that could not be written or made. Touches nothing."""
    existing = nearest_existing(folder)
    if not existing.is_dir():
        raise InputError(f"{flag} {folder}: {existing} is a file, not a folder.")
    if os.access(existing, os.W_OK | os.X_OK):
        return
    read_only = os.statvfs(existing).f_flag & os.ST_RDONLY
    cause = "is read-only" if read_only else f"is not writable by user {os.getuid()}"
    if not image_name():
        remedy = f"Choose another {flag}, or change the folder's permissions."
    elif read_only or not is_mounted(existing):
        remedy = (
            'Mount a writable folder (no ":ro"): '
            f'mkdir -p out, then add -v "$PWD/out:{folder.absolute()}" --user "$(id -u):$(id -g)"'
        )
    else:
        owner = existing.stat()
        remedy = (
            f"Run as the folder's owner: add --user {owner.st_uid}:{owner.st_gid}\n"
            'Or make the folder yourself before mounting it, and add --user "$(id -u):$(id -g)". '
            "In Kubernetes, set securityContext.fsGroup."
        )
    raise InputError(f"{flag} {folder} {cause}.", remedy)


def data_remedy(path: Path) -> str:
    """Advice for a --data path that has no data."""
    if image_name() and path.absolute() == Path("/data"):
        return 'Mount your files: add -v "$PWD/data:/data:ro". Or try --preset demo.'
    mount = " In a container it must be a mounted path." if image_name() else ""
    return f"Point --data at your files, or try --preset demo.{mount}"


def free_bytes(folder: Path) -> int | None:
    """The space left on the folder's volume and under a pod's limit, or None if it is unknown."""
    volume = os.statvfs(nearest_existing(folder))
    blocks = volume.f_bfree if os.getuid() == 0 else volume.f_bavail
    free = blocks * volume.f_frsize if volume.f_blocks else None
    return min(
        (size for size in (free, ephemeral.bytes_left(folder)) if size is not None), default=None
    )


def is_mounted(path: Path) -> bool:
    """Whether the path lies on a volume, and so outlives the container."""
    absolute = path.resolve()
    return any(os.path.ismount(part) for part in (absolute, *absolute.parents[:-1]))


@contextmanager
def cache_folder(out: Path | None = None) -> Iterator[Path]:
    """Yield the folder for downloads, kernels and prepared text, and point the libraries at it.

    Where there is no lasting cache it is a folder inside `out`, or without `out` a temporary one.
    """
    shared = lasting_cache()
    if shared is not None:
        yield _adopt(shared)
    elif out is not None:
        with _undone_on_bad_input(out / RUN_CACHE):
            yield _adopt(out / RUN_CACHE)
    else:
        with scratch_folder() as temporary:
            yield _adopt(temporary)


@contextmanager
def scratch_folder(*, roomy: bool = False) -> Iterator[Path]:
    """Yield a temporary folder in the first writable place.

    `roomy` prefers the output volume. It is for checkpoints, which a container should not keep in
    its memory or its writable layer.
    """
    places = [os.environ.get("TMPDIR"), "/tmp", "/dev/shm", "/output"]
    if roomy and image_name() and is_mounted(Path("/output")):
        places.insert(0, "/output")
    parent = next((place for place in places if place and os.access(place, os.W_OK)), None)
    with tempfile.TemporaryDirectory(
        prefix=".trainer-", dir=parent, ignore_cleanup_errors=True
    ) as temporary:
        yield Path(temporary)


def lasting_cache() -> Path | None:
    """The cache folder that outlives this command, or None if there is no writable one."""
    if image_name():
        folder = Path("/cache")
        if not is_mounted(folder):
            return None
    else:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trainer")
    if not (folder.is_absolute() and os.access(nearest_existing(folder), os.W_OK)):
        return None
    # On a shared volume, folders that another user has made may not be writable.
    is_taken = any(
        not os.access(folder / name, os.W_OK) for name in _PARTS if (folder / name).exists()
    )
    return folder / f"user-{os.getuid()}" if is_taken else folder


def _adopt(cache: Path) -> Path:
    """Point the libraries' caches and temporary files into `cache`, and return its full path."""
    cache = cache.absolute()
    # torch's own default needs a passwd entry and a writable /tmp.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache / "inductor"))
    if image_name():
        (cache / "tmp").mkdir(parents=True, exist_ok=True)
        os.environ["HOME"] = os.environ["TMPDIR"] = str(cache / "tmp")
        os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache / "triton"))
        tempfile.tempdir = None
    return cache


@contextmanager
def _undone_on_bad_input(cache: Path) -> Iterator[None]:
    """Remove what was added to the cache if the block fails on bad input.

    Bad input must leave --out as it was, although it may show only once text is prepared.
    """
    existing = nearest_existing(cache)
    prepared_before = set(cache.glob(f"{PREPARED}/*"))
    try:
        yield
    except Exception as error:
        if not isinstance(explain_fault(error), InputError):
            raise
        require_claim(cache)
        added = set(cache.glob(f"{PREPARED}/*")) - prepared_before if existing == cache else {cache}
        for folder in added:
            shutil.rmtree(folder, ignore_errors=True)
        for parent in cache.parents:
            if existing in parent.parents:
                with suppress(OSError):
                    parent.rmdir()
        raise


def nearest_existing(path: Path) -> Path:
    """The path itself if it exists, or else its nearest parent that does."""
    return next(part for part in (path, *path.parents) if os.path.lexists(part) or not part.name)
