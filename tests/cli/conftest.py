import pytest
import torch

from softfuse import cli


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    """Runs `softfuse` with the given arguments, and returns what it printed, with whitespace collapsed."""

    def run(*words, status=0):
        assert cli.main([str(word) for word in words]) == status
        return " ".join(capsys.readouterr().out.split())

    return run


@pytest.fixture
def refusal(capsys):
    """Runs `softfuse` with arguments that it must refuse, and returns its one-line error message."""

    def run(*words):
        try:
            status = cli.main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert (status, printed.out, printed.err.count("\n")) == (2, "", 1), printed
        return printed.err

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def measurable(kernel_device, monkeypatch):
    """The GPU, or without one a CPU device that the commands accept as a GPU and whose kernels run in the emulator."""
    if kernel_device.type == "cpu":
        monkeypatch.setattr(cli.measuring, "why_no_kernels", lambda device: None)
    return kernel_device
