import errno
import os

import pytest

from softfuse.lab import store

each_kind = pytest.mark.parametrize("content", [b"new", {"a": b"new", "b": b"new"}], ids=["file", "folder"])


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


@pytest.fixture(params=["links", "no links"])
def file_system(request, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no links here")

    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)


@each_kind
def test_a_run_is_written_completely_and_leaves_no_temporary_file(tmp_path, file_system, content):
    store.write_new(tmp_path / "run", content)
    assert [(path.name, contents(path)) for path in tmp_path.iterdir()] == [("run", content)]


@each_kind
@pytest.mark.parametrize("theirs", [b"theirs", {}, {"a": b"theirs"}], ids=str)
def test_a_name_that_was_taken_meanwhile_loses_neither_run(tmp_path, file_system, content, theirs):
    store.write_new(tmp_path / "run", theirs)
    with pytest.raises(FileExistsError, match="exists already") as caught:
        store.write_new(tmp_path / "run", content)
    (draft,) = tmp_path.glob("*.partial")
    assert (contents(tmp_path / "run"), contents(draft)) == (theirs, content)
    assert str(draft) in str(caught.value)


@each_kind
def test_a_write_that_fails_leaves_nothing(tmp_path, monkeypatch, content):
    def full(descriptor):
        assert not (tmp_path / "run").exists()
        raise OSError(errno.ENOSPC, "the disk is full")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="full"):
        store.write_new(tmp_path / "run", content)
    assert not list(tmp_path.iterdir())


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILE_BYTES", 10)
    (tmp_path / "run").write_bytes(b" " * 11)
    with pytest.raises(ValueError, match="too large"):
        store.read(tmp_path / "run")
