import pytest

from softfuse.dispatch import routes


@pytest.fixture
def checked(monkeypatch):
    """The calls that were checked and routed, and so were not replayed."""
    seen, forward = [], routes.forward
    monkeypatch.setattr(routes, "forward", lambda *args: seen.append(args[1]) or forward(*args))
    return seen
