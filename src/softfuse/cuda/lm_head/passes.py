"""The order of the fused kernels in a forward and a backward pass, and the scratch between them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from softfuse.core.blocking import Block, round_up
from softfuse.core.call import Tensors
from softfuse.core.lm_head import SLOPES_ALIGNMENT, Head, Sizes
from softfuse.cuda import hopper
from softfuse.cuda.lm_head import source, tuning
from softfuse.cuda.lm_head.arguments import ENTRY_WORDS, TERMS_WORDS, Packer, matrix_map
from softfuse.cuda.lm_head.launches import Launches, Mapped
from softfuse.cuda.lm_head.plan import ELEMENT_BYTES, Plan, borrows_chunk, has_chunk
from softfuse.cuda.lm_head.tuning import BLOCK_K, BLOCK_M, PAIR

_OPTIONS = {"token": "targets", "temperatures": "temperatures", "token_weight": "token_weights", "start": "start"}
_RECORDS = {"record": "records", "token_logits": "token_logits"}
_RESULTS = {"value": "values", "counts": "counts", "entropy": "entropies", "is_top1": "is_top1"}
"""From the roles of a call's tensors to the struct's pointers."""


class Fused:
    """A `Pass`, and the `Steps` of its backward pass. The host never learns how many rows are counted.

    A plain call runs no operation of torch's but allocations, because each would cost the host as much as a launch.
    """

    def __init__(
        self, chosen: Plan, launches: Launches, packer: Callable[[Head], Packer], call: Head, tensors: Tensors
    ) -> None:
        self.plan, self.launch, self.call, self.tensors = chosen, launches, call, tensors
        self.sizes, self.input, self.weight = Sizes.of(tensors), tensors["input"], tensors["linear_weight"]
        self.pack = packer(call)
        self.whole = self._numbers(Block(slice(0, self.sizes.rows), slice(0, self.sizes.classes)))
        self.per_class = {}
        if chosen.variant.bias:
            self.per_class["bias"] = self._padded(tensors["linear_bias"])
        if chosen.variant.smooths:
            self.per_class["class_weights"] = self._padded(tensors["weight"][0] if "weight" in tensors else 1.0)

        rows, self.options = self.sizes.rows, self._pointers(_OPTIONS)
        shapes = {"entries": (rows, ENTRY_WORDS), "tokens": (rows, self.sizes.tokens), "counted": ()}
        self.order = {name: self.input.new_empty(shape, dtype=torch.int32) for name, shape in shapes.items()}
        self.arrivals = {"arrivals": self.input.new_empty(2, dtype=torch.int32)}
        self.launch("order", self.whole, self.options, self.order | self.arrivals)

    # The forward pass

    def states(self) -> Tensor:
        (rows, features, classes, tokens), height, keeps = self.sizes, self.plan.blocking.rows, self.plan.uses_slopes
        states, self.chunk = self._floats(rows, self.call.state_fields(tokens)), self.input.new_empty(height, features)
        tiles = -(-classes // tuning.LOGITS.block_n)
        self.tile_states = {"tile_states": self._floats(height, tiles * self.plan.variant.tile_state_bytes // 4)}
        gathered = self.per_class | {"input": self.input} | ({"weight": self.weight} if keeps else {})
        for chunk in self.plan.blocking.chunks(rows):
            block, writes = Block(chunk, slice(0, classes)), self.tile_states | {"states": states}
            self.launch("gather", numbers := self._numbers(block), gathered, self.order | {"chunk": self.chunk})
            name, reads = "slopes" if keeps else "states", self.order | self.per_class
            self._multiply_logits(name, block, reads, writes, self.tensors.get("slopes"))
            self.launch("merge", numbers, self.order | self.tile_states, {"states": states})
        return states

    def write_results(self) -> None:
        reads = self.order | self.options | {"states": self.states()}
        self.launch("results", self.whole, reads, self._pointers(_RECORDS | _RESULTS))

    def write_slopes(self) -> None:
        reads = self.order | self.options | self._pointers(_RECORDS) | self.per_class | self.tile_states
        self.launch("finish_slopes", self.whole, reads, {role: self.tensors[role] for role in ("slopes", "units")})

    # The backward pass

    def write_gradients(self) -> None:
        """The gradient of a product is `self.gradient` times its "row_scales", or without those times "scale".

        The head's product cannot scale the rows that it sums over. So the chunk takes the rows' scales relative to
        "scale", and that product's result takes the rest.
        """
        tensors, wanted, chosen = self.tensors, self.call.wanted, self.plan.blocking
        rows, features, classes, tokens = self.sizes
        self.scales, reads = {"scale": self._floats()}, self.order | {"grads": tensors["grad"]}
        if self.plan.uses_slopes:
            self.gradient, self.scales["row_scales"] = tensors["slopes"], self._floats(rows)
            if "linear_bias" in wanted:  # Its product reads whole tiles of rows.
                self.scales["row_scales"].zero_()
            self.launch("scales", self.whole, reads | self._pointers({"units": "units"}), self.scales)
        else:
            self.gradient = self.input.new_empty(chosen.rows, round_up(chosen.columns, SLOPES_ALIGNMENT))
            self.terms = {"terms": self._floats(rows, TERMS_WORDS), "token_terms": self._floats(rows, tokens)}
            reads |= {"entropy_grads": tensors["grad_entropy"]} if "grad_entropy" in tensors else {}
            self.launch("terms", self.whole, reads | self.options | self._pointers(_RECORDS), self.terms | self.scales)

        self.has_chunk = has_chunk(wanted, self.plan.uses_slopes)
        if borrows_chunk(wanted, chosen, self.sizes):
            self.chunk = tensors["input_grad"].view(rows, features)
        else:
            self.chunk = self.input.new_empty(chosen.rows * self.has_chunk, features)
        held = chosen.held_classes(classes)
        shapes = {"input": (self.plan.sums_rows, features), "linear_bias": (held, tuning.BIAS_FEATURES)}
        shapes |= {"linear_weight": (held, features)} if chosen.rows < rows else {}
        self.sums = {role: self._floats(*shape) for role, shape in shapes.items() if role in wanted}
        if "linear_bias" in wanted:
            self.ones = self.input.new_ones(chosen.rows, tuning.BIAS_FEATURES)
            if self.plan.uses_slopes:
                self.ones[:, 0] = self.scales["row_scales"] / self.scales["scale"]
        chosen.run(self, rows, classes, wanted)

    def load_rows(self, rows: slice) -> None:
        if self.has_chunk:
            reads = self.order | self.scales | {"input": self.input}
            self.launch("gather", self._numbers(Block(rows, slice(0, 0))), reads, {"chunk": self.chunk})

    def differentiate(self, block: Block) -> None:
        if not self.plan.uses_slopes:
            reads = self.order | self.per_class | self.terms | self.scales
            self._multiply_logits("logits_grad", block, reads, {}, self.gradient)

    def add_to_input(self, block: Block) -> None:
        a = Mapped(self.gradient, matrix_map(self.gradient, BLOCK_M, _shape(block)))
        b = Mapped(self.weight, matrix_map(self.weight, BLOCK_K // PAIR))
        numbers = self._numbers(block, self._gradient_group(), adds=block.columns.start > 0)
        self.launch("input_grad", numbers, self.order, self.arrivals | {"sums": self.sums["input"]}, a, b)

    def finish_input(self, rows: slice) -> None:
        reads = self.order | self.scales | {"sums": self.sums["input"]}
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
                self.launch(name, numbers, self.order, self.arrivals | {"sums": self.sums[role]}, a, b)
            else:
                grad, width = self.tensors["linear_weight_grad"], source.tiling_of("weight_grad", features).block_n
                result = matrix_map(grad, hopper.WARP_ROWS, tile=width if width % hopper.PANEL_COLUMNS else 0)
                self.launch("weight_grad", numbers, self.order | self.scales, self.arrivals, a, b, Mapped(grad, result))

    def finish_head(self, columns: slice) -> None:
        for role in self.sums.keys() - {"input"}:
            sums = self.sums[role][self.plan.blocking.head_sums(columns)]
            sums = sums if role == "linear_weight" else sums[:, 0]
            self.tensors[f"{role}_grad"][columns] = sums.mul_(self.scales["scale"])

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
        self.launch(name, self._numbers(block, -(-pairs // groups)), reads, writes | self.arrivals, *maps)

    def _gradient_group(self) -> int:
        return tuning.SQUARE_GROUP if tuning.gradient_tiles(self.sizes.features) > tuning.SQUARE_GROUP else 1

    def _pointers(self, roles: Mapping[str, str]) -> Tensors:
        return {name: self.tensors[role].contiguous() for role, name in roles.items() if role in self.tensors}

    def _numbers(
        self, block: Block, group: int = 1, adds: bool = False, first_sum: int = 0, features: int = 0
    ) -> bytes:
        height, width = _shape(block)
        place = (block.rows.start, height, block.columns.start, width)
        return self.pack(*place, group, first_sum, adds, features or self.sizes.features)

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
