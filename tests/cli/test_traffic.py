import io
import json

import pytest

from softfuse import cli
from softfuse.lab.ladder import runs

BYTES_PER_VALUE = {
    "unfused_chain": 32,
    "thread_per_row": 16,
    "thread_per_row_online": 12,
    "warp_per_row": 12,
    "block_two_trees": 16,
    "block_one_tree": 12,
    "triton_row_on_chip": 8,
    "triton_online_over_tiles": 12,
    "library": 8,
}


def by_name(printed):
    return {rung["name"]: rung for rung in json.loads(printed)["rungs"]}


def test_four_round_trips_against_one(command, no_gpu):
    rungs = by_name(command("traffic", "--rows", 4096, "--cols", 4096, "--bandwidth", 2000, "--json"))
    assert rungs["unfused_chain"]["bytes"] == 536_870_912
    assert rungs["thread_per_row"]["flops_per_byte"] == 0.25
    assert rungs["library"].pop("note").endswith("these rows are 16,384 bytes")
    assert rungs["library"] == {
        "name": "library",
        "bytes": 134_217_728,
        "bytes_read": 67_108_864,
        "bytes_written": 67_108_864,
        "flops": 67_108_864,
        "flops_per_byte": 0.5,
        "speedup_ceiling": 4.0,
        "least_microseconds": pytest.approx(67.108864),
        "fits": True,
    }


@pytest.mark.parametrize(("dtype", "halves"), [("float32", 1), ("bfloat16", 2), ("float16", 2)])
def test_bytes_are_exact_integers_past_what_a_float_holds(command, dtype, halves):
    rows, width = 2**40 - 1, 50257
    rungs = by_name(command("traffic", "--rows", rows, "--cols", width, "--dtype", dtype, "--json"))
    assert {name: rung["bytes"] for name, rung in rungs.items()} == {
        name: each * rows * width // halves for name, each in BYTES_PER_VALUE.items()
    }
    assert [name for name, rung in rungs.items() if not rung["fits"]] == ["triton_row_on_chip"]


def test_the_table_says_where_its_bandwidth_came_from(command):
    size = ("traffic", "--rows", 4096, "--cols", 4096)
    assert "library 134,217,728 0.500 4.00× 134.22" in command(*size, "--bandwidth", 1000)
    assert f"{runs.load(runs.SHIPPED).machine['device']}, from the shipped run" in command(*size)
    measured = json.loads(command(*size, "--bandwidth", "measure", "--json"))
    assert measured["bandwidth_from"].endswith("just now")
    assert 0.1 < measured["bandwidth_gb_per_s"] < 20_000


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("--rows", value) for value in ("0", "-1", "1.5", "many", "9" * 5000)),
        ("--cols", "0"),
        ("--dtype", "int8"),
        *(("--bandwidth", value) for value in ("0", "-5", "nan", "inf", "fast", "a\nb")),
    ],
    ids=lambda value: value[:11],
)
def test_invalid_options(refusal, option, value):
    assert option in refusal("traffic", "--rows", 4, "--cols", 4, f"{option}={value}")


def test_the_library_says_where_its_formula_stops_holding(command):
    size = ("traffic", "--rows", 8, "--cols", 2**22)
    rungs = by_name(command(*size, "--json"))
    library = rungs.pop("library")
    assert (library["bytes"], library["fits"]) == (8 * 8 * 2**22, True)
    assert all(words in library["note"] for words in ("twice", "3.4 MiB", "these rows are 16.0 MiB"))
    assert library["note"] in command(*size)
    assert {rung["note"] for rung in rungs.values()} == {None}


def test_output_that_takes_only_ascii(monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", output)
    assert cli.main(["traffic", "--rows", "1", "--cols", "1"]) == 0
    assert all(words in output.buffer.getvalue() for words in (b"1 x 1 float32", b"4.00x", b"us at least"))
