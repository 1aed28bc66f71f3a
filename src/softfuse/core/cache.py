"""The disk cache of compiled kernels. A damaged entry is a miss, and an unwritable cache only costs compile time."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_reported: set[Path | None] = set()


def directory() -> Path | None:
    """The cache's folder, or None if that lies in a home directory that cannot be found."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "softfuse")
    try:
        return Path(os.environ.get("SOFTFUSE_CACHE_DIR") or default).expanduser()
    except RuntimeError:
        return None


def key_of(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    try:
        _write_atomically(_path(key), _checksum(key, payload) + payload)
    except OSError as error:
        if directory() not in _reported:
            _reported.add(directory())
            warnings.warn(
                f"softfuse cannot write its kernel cache ({error}), so every process compiles afresh. "
                "Set SOFTFUSE_CACHE_DIR to a directory that it can write.",
                RuntimeWarning,
                stacklevel=2,
            )


def _path(key: str) -> Path:
    folder = directory()
    if folder is None:
        raise OSError("there is no home directory")
    return folder / f"{key}.kernel"


def _checksum(key: str, payload: bytes) -> bytes:
    """The entry's checksum. It covers the key too, so that an intact entry under the wrong name is a miss."""
    return hashlib.sha256(key.encode() + payload).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.chmod(temporary, 0o644)  # Other users may read a cache that is built into a container image.
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
