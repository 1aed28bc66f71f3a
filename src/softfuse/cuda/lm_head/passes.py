"""The order of the fused kernels in a forward and a backward pass, and the scratch between them."""

import torch
from torch import Tensor

from softfuse.core.blocking import Block, round_up
from softfuse.core.call import IGNORED, Tensors
from softfuse.core.lm_head import SLOPES_ALIGNMENT, Head, Rows, Sizes
from softfuse.cuda import hopper
from softfuse.cuda.lm_head import source, terms, tuning
from softfuse.cuda.lm_head.arguments import STRUCT, matrix_map
from softfuse.cuda.lm_head.launches import Launches, Mapped
from softfuse.cuda.lm_head.plan import ELEMENT_BYTES, Plan
from softfuse.cuda.lm_head.tuning import BLOCK_K, BLOCK_M, PAIR
from softfuse.cuda.runtime import tensor_maps

FLOAT16_TOP = 2.0**14
"""In float16, the logits' gradient is scaled so that it may just reach this size."""


class Fused:
    """A `Pass`, and the `Steps` of its backward pass. The host never learns how many rows are counted."""

    def __init__(self, chosen: Plan, launches: Launches, call: Head, tensors: Tensors) -> None:
        self.plan, self.launch, self.call, self.tensors = chosen, launches, call, tensors
        self.sizes, self.rows = Sizes.of(tensors), Rows.of(tensors["token"])
        self.input, self.weight, token = tensors["input"], tensors["linear_weight"], tensors["token"]
        self.tokens = token.masked_fill(token >= self.sizes.classes, IGNORED).int().contiguous()
        self.ordering = {"order": self.rows.order, "counted": self.rows.counted}
        self.state_fields = call.state_fields(self.sizes.tokens)
        self.pack = STRUCT.packer(self._fixed_numbers())
        self.per_class = {}
        if chosen.variant.bias:
            self.per_class["bias"] = self._padded(tensors["linear_bias"])
        if chosen.variant.smooths:
            self.per_class["class_weights"] = self._padded(tensors["weight"][0] if "weight" in tensors else 1.0)

    # The forward pass

    def states(self) -> Tensor:
        (rows, features, classes, _), height, keeps = self.sizes, self.plan.blocking.rows, self.plan.uses_slopes
        states, self.chunk = self._floats(rows, self.state_fields).zero_(), self.input.new_empty(height, features)
        tiles = -(-classes // tuning.LOGITS.block_n)
        self.tile_states = {"tile_states": self._floats(height, tiles * self.plan.variant.tile_state_bytes // 4)}
        self.references = {"references": self._floats(rows)} if keeps else {}
        rates = {"rates": (self.tensors["factors"][:, 0] * terms.LOG2_E).contiguous()}
        per_row = self.ordering | self.per_class | {"tokens": self.tokens}
        for chunk in self.plan.blocking.chunks(rows):
            block, reads = Block(chunk, slice(0, classes)), per_row | {"input": self.input, "weight": self.weight}
            self.launch("gather", self._numbers(block), reads, {"chunk": self.chunk} | self.references)
            reads, writes = per_row | rates | self.references, self.tile_states | {"states": states}
            self._multiply_logits("slopes" if keeps else "states", block, reads, writes, self.tensors.get("slopes"))
            self.launch("merge", self._numbers(block), self.ordering | rates | self.tile_states, {"states": states})
        return states

    def write_slopes(self) -> None:
        tensors, (rows, _, classes, _) = self.tensors, self.sizes
        found = terms.terms_of(self.call, tensors, self._floats(rows, 1).fill_(1), None)
        reads = self.ordering | self.per_class | self.references | self.tile_states | {"tokens": self.tokens}
        reads |= {"terms": found.rows, "token_terms": found.tokens, "token_logits": tensors["token_logits"]}
        writes = {"slopes": tensors["slopes"], "row_scales": tensors["units"].zero_()}
        self.launch("finish_slopes", self._numbers(Block(slice(0, rows), slice(0, classes))), reads, writes)

    # The backward pass

    def write_gradients(self) -> None:
        """The gradient of a product is `self.gradient` times its row's `self.row_scales`.

        The head's product cannot scale the rows that it sums over. So the chunk takes `self.chunk_scales`, which are
        the rows' scales relative to `self.scale`, and that product's result takes the rest.
        """
        tensors, wanted, chosen = self.tensors, self.call.wanted, self.plan.blocking
        rows, features, classes, _ = self.sizes
        self.chunk_scales: Tensors = {}
        if self.plan.uses_slopes:
            self.gradient = tensors["slopes"]
            self.row_scales = (tensors["grad"][:, 0] * tensors["units"]).where(self.rows.is_counted, 0.0)
            self.scale = terms.largest(self.row_scales)
            self.chunk_scales["row_scales"] = self.row_scales / self.scale
        else:
            self.gradient = self.input.new_empty(chosen.rows, round_up(chosen.columns, SLOPES_ALIGNMENT))
            self.terms = terms.terms_of(self.call, tensors, tensors["grad"], tensors.get("grad_entropy"))
            self.scale = self._floats().fill_(1)
            if self.input.dtype == torch.float16 and not self.plan.is_invariant:
                bounds = self.terms.bounds(self.call, tensors).where(self.rows.is_counted, 0.0)
                self.scale = terms.largest(bounds) / FLOAT16_TOP
                self.terms.scale(self.scale.reciprocal())
            self.row_scales = self.scale.expand(rows).contiguous()

        self.has_chunk = not self.plan.uses_slopes or "linear_weight" in wanted
        self.chunk = self.input.new_empty(chosen.rows * self.has_chunk, features)
        held = chosen.held_classes(classes)
        shapes = {"input": (self.plan.sums_rows, features), "linear_bias": (held, tuning.BIAS_FEATURES)}
        shapes |= {"linear_weight": (held, features)} if chosen.rows < rows else {}
        self.sums = {role: self._floats(*shape) for role, shape in shapes.items() if role in wanted}
        if "linear_bias" in wanted:
            self.ones = self.input.new_zeros(chosen.rows, tuning.BIAS_FEATURES)
        chosen.run(self, rows, classes, wanted)

    def load_rows(self, rows: slice) -> None:
        if self.has_chunk:
            reads = self.ordering | {"input": self.input} | self.chunk_scales
            self.launch("gather", self._numbers(Block(rows, slice(0, 0))), reads, {"chunk": self.chunk})
        if "linear_bias" in self.sums:
            scales = self.chunk_scales.get("row_scales", self.rows.is_counted)
            self.ones[: _length(rows), 0] = scales[self.rows.order[rows]]

    def differentiate(self, block: Block) -> None:
        if not self.plan.uses_slopes:
            reads = {"tokens": self.tokens, "terms": self.terms.rows, "token_terms": self.terms.tokens}
            self._multiply_logits("logits_grad", block, self.ordering | self.per_class | reads, {}, self.gradient)

    def add_to_input(self, block: Block) -> None:
        a = Mapped(self.gradient, matrix_map(self.gradient, BLOCK_M, _shape(block)))
        b = Mapped(self.weight, matrix_map(self.weight, BLOCK_K // PAIR))
        numbers = self._numbers(block, self._gradient_group(), adds=block.columns.start > 0)
        self.launch("input_grad", numbers, self.ordering, {"sums": self.sums["input"]}, a, b)

    def finish_input(self, rows: slice) -> None:
        reads = self.ordering | {"sums": self.sums["input"], "row_scales": self.row_scales}
        self.launch(
            "scatter", self._numbers(Block(rows, slice(0, 0))), reads, {"input_grad": self.tensors["input_grad"]}
        )

    def add_to_head(self, block: Block) -> None:
        a = Mapped(self.gradient, matrix_map(self.gradient, BLOCK_K, _shape(block)))
        first_sum = self.plan.blocking.head_sums(block.columns).start
        for role in (role for role in self.call.wanted if role != "input"):
            operand = self.chunk if role == "linear_weight" else self.ones
            features = operand.shape[1]
            b = Mapped(operand, matrix_map(operand, BLOCK_K // PAIR, (_length(block.rows), features)))
            numbers = self._numbers(block, self._gradient_group(), block.rows.start > 0, first_sum, features)
            if role in self.sums:
                name = "weight_sums" if role == "linear_weight" else "bias_sums"
                self.launch(name, numbers, self.ordering, {"sums": self.sums[role]}, a, b)
            else:
                grad, width = self.tensors["linear_weight_grad"], source.tiling_of("weight_grad", features).block_n
                result = matrix_map(grad, hopper.WARP_ROWS, tile=width if width % hopper.PANEL_COLUMNS else 0)
                self.launch(
                    "weight_grad", numbers, self.ordering | {"scale": self.scale}, {}, a, b, Mapped(grad, result)
                )

    def finish_head(self, columns: slice) -> None:
        for role in self.sums.keys() - {"input"}:
            sums = self.sums[role][self.plan.blocking.head_sums(columns)]
            self.tensors[f"{role}_grad"][columns] = (sums if role == "linear_weight" else sums[:, 0]).mul_(self.scale)

    # What both share

    def _multiply_logits(self, name: str, block: Block, reads: Tensors, writes: Tensors, result: Tensor | None) -> None:
        features = self.sizes.features
        maps = [
            Mapped(self.chunk, matrix_map(self.chunk, BLOCK_M, (_length(block.rows), features))),
            Mapped(self.weight, matrix_map(self.weight, tuning.LOGITS.block_n // PAIR)),
        ]
        maps += [] if result is None else [Mapped(result, matrix_map(result, hopper.WARP_ROWS, _shape(block)))]
        # The groups are equal, since a small last one would stream the head for little work.
        pairs = -(-_length(block.rows) // tuning.PAIR_ROWS)
        groups = -(-pairs * tuning.PAIR_ROWS * features * ELEMENT_BYTES // tuning.CACHED_BYTES)
        self.launch(name, self._numbers(block, -(-pairs // groups)), reads, writes, *maps)

    def _gradient_group(self) -> int:
        return tuning.SQUARE_GROUP if self._input_tiles() > tuning.SQUARE_GROUP else 1

    def _input_tiles(self) -> int:
        return -(-self.sizes.features // tuning.gradient_tiling(self.sizes.features).block_n)

    def _fixed_numbers(self) -> dict[str, object]:
        input, softcap = self.input, self.call.on_logits.options.softcap
        outer = [
            stride * input.itemsize for size, stride in zip(input.shape[:2], input.stride(), strict=False) if size > 1
        ]
        is_aligned = input.stride(2) == 1 and all(n % tensor_maps.ALIGNMENT == 0 for n in (input.data_ptr(), *outer))
        return {
            "input_strides": input.stride(),
            "weight_stride": self.weight.stride(0),
            "slopes_stride": self.sizes.slopes_stride,
            "sequence_length": input.shape[1],
            "is_input_aligned": is_aligned,
            "tokens_per_row": self.sizes.tokens,
            "state_fields": self.state_fields,
            "clusters": self.plan.clusters,
            "input_tiles": self._input_tiles(),
            "input_steps": -(-self.plan.blocking.columns // BLOCK_K),
            "max_splits": 1 if self.plan.is_invariant else tuning.MAX_SPLITS,
            "sums_rows": self.plan.sums_rows,
            "inner": self.call.logit_scale / (softcap or 1.0),
            "softcap": softcap or 1.0,
        }

    def _numbers(
        self, block: Block, group: int = 1, adds: bool = False, first_sum: int = 0, features: int = 0
    ) -> bytes:
        height, width = _shape(block)
        place = {"first_row": block.rows.start, "height": height, "first_column": block.columns.start, "width": width}
        rest = {"group": group, "adds": adds, "first_sum": first_sum, "features": features or self.sizes.features}
        return self.pack(place | rest)

    def _padded(self, values: Tensor | float) -> Tensor:
        padded = self._floats(round_up(self.sizes.classes, tuning.LOGITS.block_n)).zero_()
        padded[: self.sizes.classes] = values
        return padded

    def _floats(self, *shape: int) -> Tensor:
        return self.input.new_empty(shape, dtype=torch.float32)


def _length(span: slice) -> int:
    return int(span.stop - span.start)


def _shape(block: Block) -> tuple[int, int]:
    return _length(block.rows), _length(block.columns)
