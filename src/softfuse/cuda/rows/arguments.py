"""The argument struct of a row kernel: `Arguments` of kernels/rows/place.cuh, or the sampler's, which wraps it."""

from collections.abc import Callable

from softfuse.core.call import Call, Options
from softfuse.cuda.rows import sampler
from softfuse.cuda.rows.plan import Kernel, Plan
from softfuse.cuda.runtime.structs import Field, Struct

_NUMBERS = tuple(f"numbers.{name}" for name in ("eps", "inner", "softcap", "factor", "smoothing", "z_loss"))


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
    return sampler.struct_around(fields, dims) if operation.samples else Struct("Arguments", fields)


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
    if plan.kernel.operation.samples:
        return sampler.packer(struct, fixed | _numbers(options), dict(plan.optional))
    pack, numbers = struct.packer(fixed), _divergence_numbers if plan.kernel.operation.compares else _numbers
    return lambda call: pack(numbers(call.options))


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


def _divergence_numbers(options: Options) -> dict[str, float]:
    """The teacher's and the student's shares take the places of a loss's two numbers."""
    return _numbers(options._replace(label_smoothing=options.beta, z_loss=1 - options.beta))
