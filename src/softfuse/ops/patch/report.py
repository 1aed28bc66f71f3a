"""What a `patch` has done."""

from collections import Counter


class PatchReport:
    """Counts of the calls that a `patch` has seen so far; print it. Calls in compiled code are not counted."""

    def __init__(self) -> None:
        self.sent: Counter[str] = Counter()
        """The calls sent to softfuse, by the name of torch's function."""
        self.left: Counter[tuple[str, str]] = Counter()
        """The calls left to torch, by that name and the reason."""

    def __repr__(self) -> str:
        lines = [(name, count, "sent to softfuse") for name, count in self.sent.items()]
        lines += [(name, count, f"left to torch: {reason}") for (name, reason), count in self.left.items()]
        lines.sort(key=lambda line: line[0])
        return "\n".join(f"{name}: {count:,} {what}" for name, count, what in lines) or "no call that softfuse has"
