"""The argument struct of a row kernel: `Arguments` of kernels/rows/place.cuh, or the sampler's, which wraps it."""

from collections.abc import Callable

from softfuse.core.call import Call, Options, Request
from softfuse.cuda.rows.plan import Kernel, Plan
from softfuse.cuda.runtime.structs import Field, Struct

_NUMBERS = tuple(f"numbers.{name}" for name in ("eps", "inner", "softcap", "factor", "smoothing", "z_loss"))
_REQUEST = tuple(f"request.{name}" for name in Request._fields)


def struct_of(kernel: Kernel) -> Struct:
    operation, dims = kernel.operation, kernel.batch_dims
    fields = [
        Field("data", "char*", (operation.operands,)),
        Field("partials", "char*"),
        *(Field(name, "i64") for name in ("rows", "width", "share")),
        Field("size", "i64", (dims,)),
        Field("stride", "i64", (operation.operands, dims)),
        Field("step", "i64", (operation.operands,)),
        Field("parts", "u32"),
        *(Field(name, "float") for name in _NUMBERS),
    ]
    if "causal" in operation.switches or "ignores" in operation.switches:
        fields.append(Field("drops.query_stride", "i64", (dims,)))
        fields += [Field("drops.diagonal", "i64"), Field("drops.ignore_index", "i64")]
    if not operation.samples:
        return Struct("Arguments", fields)
    request = map(Field, _REQUEST, ("u64", "u64", "i64", "float", "float", "float"))
    return Struct("SampleArguments", [*request, *(field._replace(name=f"row.{field.name}") for field in fields)])


def packer(plan: Plan, struct: Struct, options: Options) -> Callable[[Call], bytes]:
    """Packs the struct for any call of the variant that has these options."""
    layout = plan.layout
    fixed = {
        "rows": layout.rows,
        "width": layout.width,
        "share": plan.share,
        "size": layout.batch,
        "stride": [stride for operand in layout.operands for stride in operand.strides],
        "step": [operand.step for operand in layout.operands],
        "parts": plan.parts,
        "drops.query_stride": layout.query_strides,
        "drops.diagonal": options.diagonal(layout.queries, layout.width),
    }
    if not plan.kernel.operation.samples:
        pack = struct.packer(fixed)
        return lambda call: pack(_numbers(call.options))
    pack = struct.packer({f"row.{name}": value for name, value in (fixed | _numbers(options)).items()})
    return lambda call: pack(_request(*call.request))


def _numbers(options: Options) -> dict[str, float]:
    return {
        "numbers.eps": options.eps,
        "numbers.inner": options.inner,
        "numbers.softcap": options.softcap or 0.0,
        "numbers.factor": options.factor,
        "numbers.smoothing": options.label_smoothing,
        "numbers.z_loss": options.z_loss,
        "drops.ignore_index": options.ignore_index or 0,
    }


def _request(seed: int, position: int, *rest: float) -> dict[str, float]:
    """The kernel takes the two's complement of a negative seed or position."""
    return dict(zip(_REQUEST, (seed % 2**64, position % 2**64, *rest), strict=True))
