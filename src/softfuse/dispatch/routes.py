"""How a checked call meets the rest of torch. There are three routes, in rising order of host time:

- direct: plain tensors in eager mode go to a backend, inside an `autograd.Function` if they need a gradient;
- operator: whatever traces or intercepts torch's operations sees one `torch.library` operator, torch.ops.softfuse.*;
- formula: whatever has to look inside the operation (torch.func, forward-mode AD, DTensor) gets the reference.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.backend import C, Layouts, Settings
from softfuse.core.call import Results, Tensors
from softfuse.dispatch import backends, execution, modes, replay, sites
from softfuse.dispatch.backends import Choice
from softfuse.dispatch.family import Family, Finish, Route, Run
from softfuse.dispatch.sites import Site


def forward(
    family: Family[C], call: C, tensors: Tensors, settings: Settings, finish: Finish = tuple, site: Site | None = None
) -> Any:
    """Returns `finish(outputs)`. Only a kernel on the direct route writes to an output that is among the tensors."""
    if _formula_reason(family, call, tensors, settings):
        return finish(family.formula(call, tensors, settings))
    return _opaque(family, call, tensors, settings, finish, site)


def backward(
    family: Family[C], call: C, roles: tuple[str, ...], settings: Settings, view: Callable[[Tensors], Tensors] = dict
) -> Callable[..., Results]:
    """A backward pass, as a function of a tensor for each role. `view` gives them the shapes that the call needs.

    The formula may serve even under a forced backend, because no kernel has higher derivatives.
    """
    key: replay.Key = ("backward", (family, call.variant, roles, settings), ())
    numbers = (call,)

    def run(*given: Tensor) -> Results:
        if results := replay.replay(key, given, numbers):
            return results  # type: ignore[no-any-return]
        tensors = view(dict(zip(roles, given, strict=True)))
        if modes.wants_gradient(given) or any(map(modes.needs_formula, given)):
            return family.formula(call, tensors, settings)
        site = Site(key, roles, given, numbers, _second)
        return _opaque(family, call, tensors, settings, tuple, site)  # type: ignore[no-any-return]

    return run


def compute(family: Family[C], call: C, tensors: Tensors, settings: Settings) -> Results:
    """Where the direct and operator routes end. The tensors have real memory, and autograd is not recording."""
    return _runner(family, call, tensors, settings)[0](*tensors.values())  # type: ignore[no-any-return]


def explained(family: Family[C], call: C, tensors: Tensors, settings: Settings) -> Choice:
    """What will serve when `forward` is called. It raises and warns as that would."""
    if reason := _formula_reason(family, call, tensors, settings):
        refusals = {each.NAME: backends.refusal(each, call, tensors, settings) or reason for each in family.backends}
        return Choice("reference", None, {}, refusals, reason, is_formula=True)
    choice = backends.choose(family, call, tensors, settings)
    if choice.reason:
        backends.fall_back(call.name, choice.reason, settings, choice.is_broken)
    return choice


def as_results(returned: Any) -> Results:
    """The outputs that an operator returned."""
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)


def _formula_reason(family: Family[C], call: C, tensors: Tensors, settings: Settings) -> str | None:
    """Why a forward pass takes the formula route. Raises if there is a reason and a backend is forced."""
    reason = family.prefers_formula(call, tensors, settings) if family.prefers_formula else _is_portable(settings)
    for tensor in tensors.values():
        reason = reason or modes.needs_formula(tensor)
    if not reason and modes.wants_gradient(tensors.values()):
        reason = family.missing_gradient(call, tensors)
    if reason:
        reason = backends.unsupported_reason(family.backends, call, tensors, settings) or reason
        backends.fall_back(call.name, reason, settings)
    return reason


def _is_portable(settings: Settings) -> str | None:
    if settings.backend == "reference" and not settings.invariant and private.is_exporting():
        return "an export under use_backend('reference') holds only torch's own operations"
    return None


def _opaque(family: Family[C], call: C, tensors: Tensors, settings: Settings, finish: Finish, site: Site | None) -> Any:
    """The two routes on which torch sees nothing of the formula."""
    if any(map(modes.needs_operator, tensors.values())):
        operator = getattr(torch.ops.softfuse, call.name)
        return finish(as_results(operator(*family.operator.pack(call, tensors, settings))))
    run, choice = _runner(family, call, tensors, settings)
    entry = sites.remember(site, family, call, tensors, settings, choice, finish) if site and choice else None
    # A first call runs its new entry, so that it saves and returns what later calls do. A call with derived inputs
    # does not, because the entry would make them again, and so draw an unseeded sample's random seeds twice.
    if site and entry and not site.derived and (result := entry(site.given, site.numbers)) is not None:
        return result
    if family.differentiate and modes.wants_gradient(tensors.values()):
        return family.differentiate(family, call, modes.inputs_of(tensors), settings, run, finish)(*tensors.values())
    return finish(run(*tensors.values()))


def _runner(family: Family[C], call: C, tensors: Tensors, settings: Settings) -> tuple[Run, Choice | None]:
    """What computes the outputs from these tensors, and the choice of backend if one runs directly on them."""
    roles, given = tuple(tensors), tuple(tensors.values())

    def by(route: Route[C]) -> tuple[Run, None]:
        return lambda *given: route(call, dict(zip(roles, given, strict=True)), settings), None

    if family.own_route and (route := family.own_route(call)):
        return by(route)
    key: replay.Key = ("prepared", (family, call.variant, roles, settings), ())
    found = replay.replay(key, given, (call,), is_routed=True)
    if found is None:
        for role, tensor in tensors.items():  # A backward pass, or an exported graph, has checked nothing.
            modes.check_allocated(call.name, role, tensor)
        if any(map(modes.is_lazy, given)):
            return by(lambda call, tensors, settings: compute(family, call, _materialized(tensors), settings))
        found = _prepare(key, family, call, tensors, settings)
    run, choice = found
    if run is None:
        backends.fall_back(call.name, choice.reason, settings, choice.is_broken)
        return by(family.reference)
    return run, choice


def _prepare(key: replay.Key, family: Family[C], call: C, tensors: Tensors, settings: Settings) -> Any:
    """Chooses a backend, and leaves an entry that gives (run, choice). If the reference has to serve, `run` is None."""
    roles, given = tuple(tensors), tuple(tensors.values())
    choice = backends.choose(family, call, tensors, settings)
    prepared = choice.prepared
    resizable = prepared.resizable if prepared else {}
    run = execution.runner(prepared, choice.outputs, roles, given[0].device) if prepared else None

    def bind(numbers: tuple[Any, ...], layouts: Layouts) -> Any:
        if not (prepared and run):
            return None, choice
        launch = prepared.bind(numbers[0], layouts)
        return launch and (partial(run, launch), choice)

    if prepared or choice.is_broken:  # A compilation that fails is slow too.
        script = replay.guarded(roles, given, (call,), bind, resizable)
        script.add("return bound")
        replay.keep(key, given[0], script)
    return bind((call,), replay.layouts_of([tensors[role] for role in resizable]))


def _materialized(tensors: Tensors) -> Tensors:
    return {role: tensor.clone() if modes.is_lazy(tensor) else tensor for role, tensor in tensors.items()}


def _second(first: C, second: C) -> C:
    return second
