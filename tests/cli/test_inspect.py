"""The inspector. It needs NVRTC and nvdisasm, and no GPU."""

import json
import re
import sys

import pytest

import minitorch_ut as mt
from minitorch_ut.cli.main import main

pytestmark = pytest.mark.inspect


@pytest.fixture
def inspect(capsys):
    def run(command):
        assert main(["inspect", *command.split(), "--arch", "sm_86", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no-bias", [12, 2, 6, 0, 0, 2]),
        ("", [14, 0, 8, 0, 0, 2]),
        ("--relu", [14, 0, 8, 0, 2, 2]),
    ],
)
def test_a_linear_is_its_four_parts_and_no_more(inspect, flags, expected):
    found = inspect(f"linear 4 2 {flags}")
    counts = [found["sass"].get(name, 0) for name in ("FMUL", "FFMA", "FADD", "FMNMX")]
    assert [found["values_loaded"], *counts, found["values_stored"]] == expected
    assert (found["ftz"], found["loop_branches"], found["spill_bytes"]) == (0, 0, 0)
    assert "BRA" not in found["sass"]


def test_a_fused_chain_stores_no_hidden_value(inspect):
    fused, split = inspect("mlp 4 2 4"), inspect("mlp 4 2 4 --split")
    assert (fused["values_stored"], split["values_stored"]) == (4, 6)
    assert fused["sass"]["FFMA"] == split["sass"]["FFMA"] == 16
    assert [x["bytes_stored"] for x in split["kernels"]] == [8, 16]


def test_what_each_switch_shows(inspect):
    listed = inspect("linear 4 2 --relu --fast-math --sass --ptx")
    assert listed["ftz"] == listed["sass_text"].count(".FTZ") == 8
    assert "max.NaN" in listed["ptx_text"]
    loops = [
        inspect(f"linear 4 2 --unroll {x}")["loop_branches"] for x in ("auto", "none", "runtime")
    ]
    assert loops[0] == 0 < min(loops[1:])


def test_the_tensor_cores(inspect):
    found = inspect("mlp 32 64 16 --dtype bfloat16 --backward")
    assert found["sass"]["HMMA"] > 0
    assert found["shared_bytes"] == 2 * (32 * 72 + 64 * 24) + 4 * 80 + 2 * 128 * (96 + 16)


def test_any_kernel_by_name_or_instance(inspect):
    assert inspect("kernel layer_norm")["kernels"][0]["name"] == "layer_norm<bf16, 768, 8, 32, 1>"
    found = mt.inspect_kernel("activation<float, 4, relu>").to_dict()
    assert (found["bytes_loaded"], found["bytes_stored"], found["sass"]["FMNMX"]) == (16, 16, 4)
    # Its file holds other kernels, which must not be counted.
    assert inspect("kernel square_sums")["bytes_stored"] == 4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("kernel nothing", "there is no kernel 'nothing'; there are activation, "),
        ("kernel adamw --unroll runtime", "only a float32 Linear or MLP"),
        ("linear 4 17", "16 wide in float32 and 128 wide in bfloat16"),
        ("linear 4 2 --arch hopper", "arch must be like sm_86"),
        ("linear 4 2 --arch sm_11", "cannot compile .* for sm_11"),
        ("linear 4 2 --arch sm_75 --dtype bfloat16", "sm_75 has no bfloat16 tensor cores"),
        ("mlp 4", "two or more sizes"),
    ],
)
def test_bad_requests(command, message, capsys):
    assert main(["inspect", *command.split()]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_without_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert main(["inspect", "linear", "4", "2"]) == 1
    assert 'pip install ".[inspect]"' in capsys.readouterr().err
