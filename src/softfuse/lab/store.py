"""Saved runs on disk: versioned JSON that is written atomically, never overwrites, and is validated when read."""

import dataclasses
import json
import math
import os
import secrets
import shutil
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MAX_FILE_BYTES = 64 * 2**20
MAX_NUMBER = 2**63
RUN_FILE = "run.json"
"""The name of the JSON file within a run that is saved as a folder."""
SHIPPED = Path(__file__).with_name("results")
"""The runs that come with the package."""


class NameTaken(FileExistsError):
    """The path that `write_new` was given exists already."""

    def __init__(self, message: str, draft: Path) -> None:
        super().__init__(message)
        self.draft = draft
        """The temporary path at which the content was left."""


@dataclasses.dataclass(frozen=True)
class Format(Generic[T]):
    name: str
    version: int
    noun: str
    kind: type[T]
    """The dataclass whose fields follow `format` and `version`."""
    line_start: str
    """Each JSON object whose first key is this one starts a new line, so that files can be diffed."""
    added: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The format version that added each newer field. In an older file, the field takes its default."""

    def dump(self, value: Any) -> bytes:
        text = json.dumps({"format": self.name, "version": self.version, **dataclasses.asdict(value)}, allow_nan=False)
        start = f'{{"{self.line_start}"'
        return (text.replace(start, "\n" + start) + "\n").encode()

    def load(self, path: Path) -> T:
        content = read(path)
        try:
            data = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
        if not isinstance(data, dict) or data.pop("format", None) != self.name:
            raise ValueError(f"{path} is not a softfuse {self.noun}")
        version = data.pop("version", None)
        if type(version) is not int or not 1 <= version <= self.version:
            raise ValueError(f"{path} has format version {version!r:.40}, and this softfuse reads up to {self.version}")
        later = {name for name, since in self.added.items() if since > version}
        try:
            return typing.cast(T, _decode(self.kind, data, "run", later))
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from error


def run_file(path: Path) -> Path:
    """The JSON file of a run, given either that file or the run's folder."""
    return path / RUN_FILE if path.is_dir() else path


def read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is too large to be a saved run (the limit is {MAX_FILE_BYTES >> 20} MiB)")
    return content


def check_time(name: str, microseconds: float | None, least: float = 1e-3) -> None:
    """Checks that a time is within bounds that keep every rate and ratio in a report finite."""
    if microseconds is not None and not least <= microseconds <= 1e12:
        raise ValueError(f"{name} must be from {least:g} to 1e12 microseconds, not {microseconds}")


def check_not_negative(name: str, *values: float | None) -> None:
    if not all(value is None or value >= 0 for value in values):
        raise ValueError(f"{name} cannot be negative")


def write_new(path: Path, content: bytes | Mapping[str, bytes]) -> None:
    """Atomically creates a file, or a folder of files if `content` maps names to bytes.

    If `path` exists by then, this raises `NameTaken` and leaves the content in a temporary path beside it.
    """
    draft = path.with_name(f"{path.name[:200]}.{secrets.token_hex(4)}.partial")
    try:
        if isinstance(content, bytes):
            _write(draft, content)
        else:
            draft.mkdir()
            for name, part in content.items():
                _write(draft / name, part)
    except BaseException:
        discard(draft)
        raise
    try:
        _rename_if_free(draft, path)
    except OSError as error:
        message = f"{path} cannot be made ({error.strerror}), so its content is in {draft}"
        raise (NameTaken(message, draft) if os.path.lexists(path) else type(error)(message)) from error


def discard(draft: Path) -> None:
    shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)


def _write(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _rename_if_free(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # Unlike a rename, a hard link fails if the path exists.
    except OSError:
        # Folders cannot be hard-linked, and some file systems have no links, so fall back to a rename. For a folder
        # that is safe too, as it cannot replace a file or a non-empty folder.
        if os.path.lexists(path):
            raise FileExistsError(0, "it exists already") from None
        draft.rename(path)
    else:
        draft.unlink()


def _decode(kind: Any, value: Any, where: str, later: set[str]) -> Any:
    """Converts a JSON value to the type `kind`. The fields in `later` are newer than the file, so it lacks them."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, where, later)
    if origin is typing.Literal and value in arguments:
        return value
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_decode(arguments[0], item, f"{where}[{index}]", later) for index, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}[{key!r:.40}]", later) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = {field.name: field.type for field in dataclasses.fields(kind) if field.name not in later}
        if odd := sorted(fields.keys() ^ value.keys()):
            raise ValueError(f"{where} {'lacks' if odd[0] in fields else 'has an unknown field'} {odd[0]!r:.40}")
        return kind(**{name: _decode(field, value[name], f"{where}.{name}", later) for name, field in fields.items()})
    if kind is float and type(value) in (int, float) and abs(value) < 2**128 and math.isfinite(value):
        return float(value)
    if type(value) is kind and (kind in (str, bool) or (kind is int and abs(value) < MAX_NUMBER)):
        return value
    raise ValueError(f"{where} cannot be {value!r:.40}")
