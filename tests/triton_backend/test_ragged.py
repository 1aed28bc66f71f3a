"""How the Triton kernels divide a ragged batch: among programs, and between the decode and the forward kernel."""

import pytest
import torch
from support.attention import assert_attends_packed, assert_decodes, packed, paged

import softfuse
from softfuse.triton import tuning


def plan_of(*arguments):
    return softfuse.explain(softfuse.paged_attention, *arguments[:5], cu_seq_q=arguments[5]).tiling


def test_a_search_of_several_steps_finds_every_sequence(triton_device, monkeypatch):
    lengths = [0, 3, 0, 0, 33, 1, 32, 0, 2, 27, 0]
    if triton_device.type == "cuda":
        lengths *= 100
    else:
        import triton.language as tl

        monkeypatch.setattr("softfuse.triton.kernels.sequences.PROBES", tl.constexpr(2))
    assert_attends_packed(*packed(triton_device, lengths, dtype=torch.float32, heads=(1, 1), spare=3), backward=False)


def test_a_boundary_for_each_token_does_not_enlarge_the_grid(triton_device, pretend_card):
    pretend_card(132, is_hopper=False)
    q = torch.empty(16384, 32, 16, dtype=torch.float16, device=triton_device)

    def programs(sequences):
        boundaries = (torch.arange(sequences + 1, device=triton_device) * 4096).clamp(max=len(q))
        return softfuse.explain(softfuse.varlen_attention, q, q, q, boundaries).tiling.programs

    tiles = len(q) // 128
    assert programs(1000) == 32 * (tiles + 1000 + 2)
    assert programs(4096) == programs(16384) == 32 * (2 * tiles + 2)


@pytest.fixture
def cap_grids(pretend_card, monkeypatch):
    """Caps the grid of every packed call, with as little room as possible, or of none."""

    def install(is_capped):
        monkeypatch.setattr(tuning, "CAPPED_PROGRAMS", 1)
        monkeypatch.setattr(tuning, "CAPPED_RATIO", 0 if is_capped else 2**30)
        pretend_card(1, is_hopper=False)

    return install


def results_and_gradients(q, k, v, *boundaries, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    output, lse = softfuse.varlen_attention(*leaves, *boundaries, is_causal=True, return_lse=True, **options)
    return output, lse, *torch.autograd.grad(output, leaves, q)


@pytest.mark.parametrize(
    ("cu_seq_q", "cu_seq_k"),
    [
        pytest.param([0, 37] + [40] * 9, None, id="trailing empty sequences"),
        pytest.param([2, 2, 5] + [6] * 8, None, id="tokens on both sides"),
        pytest.param([*range(10), 40], None, id="single tokens"),
        pytest.param([0, 3, 9] + [12] * 4, [0, 35, 35, 35, 36, 38, 38], id="keys that end later"),
        pytest.param([0] * 7, None, id="only empty sequences"),
    ],
)
def test_a_capped_grid_gives_the_same_bits(triton_device, cap_grids, triton_launches, cu_seq_q, cu_seq_k):
    q, k, v, *_ = packed(triton_device, [40], dtype=torch.float32)
    boundaries = [torch.tensor(each, device=triton_device) for each in (cu_seq_q, cu_seq_k) if each]
    sinks, found = torch.randn(2, device=triton_device), []
    for is_capped in (True, False):
        cap_grids(is_capped)
        found.append(results_and_gradients(q, k, v, *boundaries, sinks=sinks))
    slots = len(cu_seq_q) + 2
    assert [launch.programs for launch in triton_launches] == [8, 8, 4, 2 * slots, 2 * slots, slots]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.usefixtures("values_unseen")
def test_a_capped_grid_clamps_boundaries_that_overrun(triton_device, cap_grids):
    cap_grids(True)
    q, k, v, cu_seq_q, _ = packed(triton_device, [7, 33], dtype=torch.float32, heads=(1, 1))
    overrunning = torch.tensor([-5, 7, 41, 50, 2**31, 2**40], device=triton_device)
    found, expected = (results_and_gradients(q, k, v, each) for each in (overrunning, cu_seq_q))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("values_unseen")
@pytest.mark.parametrize("falling", [[0, 30, 9, 0, 0, 0], [40, 3, 99, -7, 35, 20]])
def test_a_capped_grid_stays_within_its_tensors_if_boundaries_fall(triton_device, cap_grids, monkeypatch, falling):
    if triton_device.type == "cuda":
        pytest.skip("only the interpreter shows the addresses")
    from triton.runtime.interpreter import interpreter_builder

    touched = []
    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):

        def spy(pointers, *rest, access=getattr(interpreter_builder, name), mask_at=mask_at):  # noqa: B008
            touched.extend(pointers.data[rest[mask_at].data.astype(bool)].tolist())
            return access(pointers, *rest)

        monkeypatch.setattr(interpreter_builder, name, spy)
    cap_grids(True)
    buffer = torch.randn(3, 40, 1, 16)
    results_and_gradients(buffer[1], buffer[1], buffer[1], torch.tensor(falling))
    assert {(address - buffer.data_ptr()) // buffer[1].nbytes for address in touched} & {0, 1, 2} == {1}


def test_only_the_values_want_a_gradient(triton_device):
    q, k, v, cu_seq_q, _ = packed(triton_device, [5, 9], dtype=torch.float32, spare=2)
    found = []
    for backend in ("triton", "reference"):
        with softfuse.use_backend(backend):
            output = softfuse.varlen_attention(q, k, v.requires_grad_(), cu_seq_q, is_causal=True)
            found += torch.autograd.grad(output.sum(), v)
    torch.testing.assert_close(*found)


def test_each_sequence_is_taken_by_exactly_one_kernel(triton_device):
    """The output replaces the query, so a sequence that both kernels took would be attended twice."""
    arguments = paged(triton_device, [20, 30, 9], heads=(3, 1), queries=[5, 6, 1], spare=1)
    assert plan_of(*arguments).few == 5
    expected = assert_decodes(*arguments).output
    assert torch.equal(softfuse.paged_attention(*arguments[:5], cu_seq_q=arguments[5], out=arguments[0]), expected)


def test_a_small_batch_of_short_chunks_is_split_over_several_tiles_of_rows(triton_device, pretend_card):
    pretend_card(12, is_hopper=True, capability=80)
    arguments = paged(triton_device, [700, 600], heads=(6, 1), queries=[19, 2])
    plan = plan_of(*arguments)
    assert (plan.few, plan.tiles.block_m, plan.workers) == (21, 64, 12)
    assert_decodes(*arguments, window=520)


@pytest.mark.parametrize(("queries", "rows"), [([8] * 40, 32), ([1] * 39 + [300], 16)], ids=["drafts", "mixed"])
def test_only_draft_tokens_make_a_large_batchs_decode_tile_taller(triton_device, pretend_card, queries, rows):
    pretend_card(108, is_hopper=False)
    assert plan_of(*paged(triton_device, queries, heads=(8, 2), queries=queries, width=64)).tiles.block_m == rows


def test_a_wider_block_table_compiles_nothing(triton_device, triton_compilations):
    q, k, v, table, lengths, cu_seq_q = paged(triton_device, [30, 20], heads=(4, 1), queries=[1, 20], width=9)
    for width in (3, 5, 9):
        assert_decodes(q, k, v, table[:, :width].contiguous(), lengths, cu_seq_q)
    assert len(triton_compilations) == 2
