"""How a call meets the rest of torch. There are three routes, in rising order of host time:

- direct: a plain tensor in eager mode goes to a backend, inside an `autograd.Function` if it needs a gradient;
- operator: whatever traces or intercepts torch operations sees one `torch.library` operator, torch.ops.softfuse.*;
- formula: what has to look inside the operation (torch.func, forward AD, DTensor) gets the reference.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from softfuse.core.call import Tensors
from softfuse.core.recording import is_exporting
from softfuse.dispatch import backends, modes
from softfuse.dispatch.settings import Settings


class _Named(Protocol):
    @property
    def name(self) -> str: ...


C = TypeVar("C", bound=_Named)
K = TypeVar("K")
R = TypeVar("R")
Route = Callable[[C, Tensors, Settings], R]

_library = torch.library.Library("softfuse", "DEF")


class Family(ABC, Generic[C, K, R]):
    """Operations whose calls are a C, whose kernels are a K, and whose results are an R.

    A subclass describes them, in the methods down to `empty`. Those from `forward` on make every decision.
    """

    @abstractmethod
    def objection(self, call: C, tensors: Tensors, settings: Settings) -> str | None:
        """Why no kernel will run, as far as that is known without a device or a compiler."""

    @abstractmethod
    def prepare(self, call: C, tensors: Tensors, settings: Settings, out: Tensor | None) -> K:
        """Raises `Unsupported` if no kernel can serve."""

    @abstractmethod
    def launch(self, kernel: K, call: C, tensors: Tensors, out: Tensor | None) -> R: ...

    @abstractmethod
    def fallback(self, call: C, tensors: Tensors, settings: Settings) -> R:
        """The reference in a kernel's place, with results that are laid out as the kernel's."""

    def formula(self, call: C, tensors: Tensors, settings: Settings) -> R:
        """The reference, for autograd or a transform to look into."""
        return self.fallback(call, tensors, settings)

    def formula_in_operator(self, call: C, tensors: Tensors, settings: Settings) -> R:
        """The same, with the results of the operator's schema."""
        return self.formula(call, tensors, settings)

    def prefers_formula(self, call: C, tensors: Tensors, settings: Settings) -> str | None:
        """Why a forward pass is better left open to autograd and compilers, though nothing has to look inside it."""
        is_portable = settings.backend == "reference" and not settings.invariant and is_exporting()
        return "an export under use_backend('reference') holds only torch's own operations" if is_portable else None

    @abstractmethod
    def missing_gradient(self, call: C, tensors: Tensors) -> str | None:
        """Given that some tensor wants a gradient: why `recorded` cannot give it."""

    def recorded(self, call: C, tensors: Tensors, settings: Settings, run: Route[C, R]) -> R:
        """The result of `run`, with a backward pass that calls `backward`."""
        raise NotImplementedError

    @abstractmethod
    def pack(self, call: C, tensors: Tensors, settings: Settings) -> Sequence[Any]:
        """The operator's arguments."""

    @abstractmethod
    def unpack(self, name: str, arguments: Sequence[Any]) -> tuple[C, Tensors, Settings]: ...

    @abstractmethod
    def empty(self, call: C, tensors: Tensors) -> R:
        """The operator's results, without values."""

    def forward(self, call: C, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> R:
        """A kernel on the direct route writes the first result to `out`. Every other way gives a new tensor."""
        if self._formula_reason(call, tensors, settings):
            return self.formula(call, tensors, settings)
        return self._closed(call, tensors, settings, out)

    def backward(self, call: C, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> R:
        """The same, but the formula may serve under a forced backend: no kernel has higher derivatives."""
        if modes.wants_gradient(tensors.values()) or any(map(modes.needs_formula, tensors.values())):
            return self.formula(call, tensors, settings)
        return self._closed(call, tensors, settings, out)

    def compute(self, call: C, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> R:
        """The end of the direct route and of the operator's, where the tensors have real memory."""
        for role, tensor in tensors.items():  # A backward pass, or an exported graph, has checked nothing.
            modes.check_allocated(call.name, role, tensor)
        tensors = {role: tensor.clone() if modes.is_lazy(tensor) else tensor for role, tensor in tensors.items()}
        out = None if out is None or modes.is_lazy(out) else out
        kernel = self.select(call, tensors, settings, out)
        if isinstance(kernel, str):
            return self.fallback(call, tensors, settings)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return self.launch(kernel, call, tensors, out)

    def select(self, call: C, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> K | str:
        """A kernel, or the reason why the reference has to serve."""
        objection = self.objection(call, tensors, settings)
        return backends.attempt(call.name, settings, objection, lambda: self.prepare(call, tensors, settings, out))

    def explained(self, call: C, tensors: Tensors, settings: Settings, out: Tensor | None = None) -> K | str:
        """What `select` will say when `forward` gets to it, or why it will not."""
        return self._formula_reason(call, tensors, settings) or self.select(call, tensors, settings, out)

    def repeatable(
        self,
        call: C,
        tensors: Tensors,
        settings: Settings,
        given: Tensors,
        out: Tensor | None = None,
        **results: Tensor,
    ) -> K | None:
        """The kernel, if the call took the direct route to one, on views of the `given` tensors."""
        addressed = modes.are_addressed(given, tensors | results)
        kernel = self.select(call, tensors, settings, out) if addressed else None
        return None if isinstance(kernel, str) else kernel

    def define(self, name: str, schema: str) -> None:
        """Makes the operator, whose arguments arrive checked.

        An exported graph calls it with no Python of ours around it, so it does its own autograd: the kind that
        `torch.library.register_autograd` provides would drop forward-mode derivatives without a word.
        """
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        operator = getattr(torch.ops.softfuse, name).default

        def below_autograd(arguments: Sequence[Any]) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*arguments)

        def differentiate(*arguments: Any) -> Any:
            call, tensors, settings = self.unpack(name, arguments)
            wanted = modes.wants_gradient(tensors.values())
            if any(map(modes.is_transformed, tensors.values())) or (wanted and self.missing_gradient(call, tensors)):
                return self.formula_in_operator(call, tensors, settings)
            if wanted:
                return self.recorded(call, tensors, settings, lambda *task: below_autograd(self.pack(*task)))
            return below_autograd(arguments)

        run = torch._disable_dynamo(lambda *arguments: self.compute(*self.unpack(name, arguments)))  # type: ignore[attr-defined]
        _library.impl(name, run, "CompositeExplicitAutograd")
        _library.impl(name, differentiate, "Autograd")
        torch.library.register_fake(
            operator, lambda *arguments: self.empty(*self.unpack(name, arguments)[:2]), lib=_library
        )

    def _formula_reason(self, call: C, tensors: Tensors, settings: Settings) -> str | None:
        """Raises if there is one and a backend is forced."""
        reason = self.prefers_formula(call, tensors, settings)
        for tensor in tensors.values():
            reason = reason or modes.needs_formula(tensor)
        if not reason and modes.wants_gradient(tensors.values()):
            reason = self.missing_gradient(call, tensors)
        if reason:
            reason = self.objection(call, tensors, settings) or reason
            backends.allow_fallback(call.name, reason, settings)
        return reason

    def _closed(self, call: C, tensors: Tensors, settings: Settings, out: Tensor | None) -> R:
        """The two routes on which torch sees nothing of the formula."""
        if any(map(modes.needs_operator, tensors.values())):
            result: R = getattr(torch.ops.softfuse, call.name)(*self.pack(call, tensors, settings))
            return result
        if modes.wants_gradient(tensors.values()):
            return self.recorded(call, tensors, settings, self.compute)
        return self.compute(call, tensors, settings, out)
