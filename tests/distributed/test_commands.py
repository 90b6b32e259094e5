"""The commands, as a user starts them. They run on the CPU even where there is a GPU."""

import html
import json
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch

from overlap.bench.reports import report_of
from overlap.check.precisions import PRECISIONS
from overlap.cli.main import main
from tests.distributed.ranks import ROOT, run, torchrun


def command(tmp_path, *arguments):
    path = tmp_path / "report.json"
    done = run(1, "-m", "overlap", *arguments, "--device=cpu", f"--json={path}")
    return done, json.loads(path.read_text())["runs"]


def test_info_under_torchrun(tmp_path):
    path = tmp_path / "info.json"
    done = torchrun(2, "-m", "--", "overlap", "info", "--device=cpu", f"--json={path}")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("cublasmp  no: it runs on CUDA tensors") == 1
    (report,) = json.loads(path.read_text())["runs"]
    assert report["backends"]["ring"] == "available"
    assert list(report["topology"]) == ["rig", "memory", "rank 0", "rank 1"]


def test_check_selects_by_name_and_fails_on_a_required_skip(tmp_path):
    done, (report,) = command(tmp_path, "check", "-k", "rs-*-fp32-*ragged", "--require=cublasmp")
    assert done.returncode == 1
    assert "FAILED rs-cublasmp-fp32" in done.stdout
    statuses = {(case["name"].split("-")[1], case["status"]) for case in report["cases"]}
    statuses = {(name.partition("_")[0], s) for name, s in statuses if not name.startswith("fused")}
    assert statuses - {("auto", "passed")} == {
        ("ring", "passed"),
        ("torch", "passed"),
        ("cublasmp", "failed"),
    }
    assert all(re.match("rs-.*-fp32-.*ragged", case["name"]) for case in report["cases"])


@pytest.mark.full
def test_bench_times_every_precision_for_each_rank_count(tmp_path):
    options = ["--shape=48x32x64", "--rounds=1", "--op", "ag", "rs", "ar", "--scaling", *PRECISIONS]
    done, reports = command(tmp_path, "bench", "--nproc", "1", "2", *options)
    assert done.returncode == 0, done.stdout
    assert [report["ranks"] for report in reports] == [1, 2]
    records = {(r["operation"], r["precision"]): r for r in reports[1]["records"]}
    assert len(records) == 3 * len(PRECISIONS)
    for record in records.values():
        assert {"gemm", "collective", "auto", "ring", "torch"} <= set(record["microseconds"])
        assert {"cublasmp", "fused kernel", "fused copies"} <= set(record["skipped"])
    for name in ("bf16", "fp8", "fp8_fast"):
        assert all("plain" in records[op, name]["microseconds"] for op in ("ag", "rs", "ar"))
    assert "plain" in records["ag", "mxfp8"]["skipped"]
    sent = {name: records["ag", name]["bytes_sent"]["ring"] for name in ("bf16", "fp8", "mxfp8")}
    assert sent == {"bf16": 24 * 128, "fp8": 24 * 64, "mxfp8": 24 * 66}
    assert (records["rs", "bf16"]["emulated"], records["rs", "mxfp8"]["emulated"]) == (
        [],
        ["auto", "ring", "torch", "torch pipelined"],
    )


def test_bench_times_the_chosen_columns_and_modes_and_plots_them(tmp_path):
    options = ["--shape=48x32x64", "--op=ag", "--rounds=1", f"--plot={tmp_path}"]
    done, (report,) = command(
        tmp_path, "bench", *options, "--only", "auto", "peers", "--modes", "eager", "host"
    )
    assert done.returncode == 0, done.stdout
    assert {record["mode"]: set(record["microseconds"]) for record in report["records"]} == {
        "eager": {"gemm", "auto", "plain"},
        "host": {"torch.mm", "auto", "plain"},
    }
    assert report["records"][0]["auto"] == {"backend": "ring", "transport": None}
    assert (report["rig"], report["targets"]) == ("the CPU", [])
    on_a_gpu = report_of(report["kind"], "a GPU", report["ranks"], report["records"])
    assert [figure["mode"] for figure in on_a_gpu["targets"]] == ["eager", "eager", "host"]
    files = {"report.json", "2-ranks.json", "speed-up.png", "above-floor.png"}
    assert {path.name for path in tmp_path.iterdir()} == files


@pytest.mark.full
def test_training_saves_no_more_than_megatron_and_less_than_dtensor(tmp_path):
    options = ["--training", "--rounds=1", "--tokens=64", "--scaling", "bf16", "mxfp8"]
    done, (report,) = command(tmp_path, "bench", *options)
    assert done.returncode == 0, done.stdout
    for plain, scaled in zip(report["records"][::2], report["records"][1::2], strict=True):
        megatron, dtensor = (plain["bytes"][name]["saved"] for name in ("Megatron-Core", "DTensor"))
        for record in (plain, scaled):
            saved = {name: memory["saved"] for name, memory in record["bytes"].items()}
            assert 0 < saved["overlap.dtensor"] < dtensor
            assert max(saved[f"overlap.{n}"] for n in ("nn", "dtensor", "megatron")) <= megatron
            assert set(record["microseconds"]) == set(saved)
        assert "async-TP" in plain["skipped"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--shape", "4x4"], "4x4 is not MxNxK"),
        (["bench", "--nproc", "0"], "0 is not a positive number"),
        (["bench", "--nproc", "3", "--shape", "8x8x8"], "M must be a multiple of 3 ranks"),
        (["bench", "--nproc", "4", "--tokens", "2"], "--tokens 2 is too few for 4 ranks"),
        (["bench", "--slow-link"], "need a GPU"),
        (["bench", "--kernels", "fused"], "need a GPU"),
        (["bench", "--modes", "graph"], "--modes graph needs a GPU"),
        (["bench", "--training", "--only", "auto"], "leave --training nothing to time"),
        (["bench", "--training", "--nproc", "3"], "3 ranks cannot share the 8 key heads of tiny"),
        (["bench", "--training", "--scaling", "bf16_e4m3"], "--training takes presets"),
        (["check", "--json", "/no/such/folder/report.json"], "a folder that exists"),
        (["report", "/no/such/folder/report.html"], "a folder that exists"),
        (["report", "--nproc", "2", "4"], "one --nproc"),
        (["bench", "--trace", "t.json", "--nproc", "2", "4"], "--trace takes one"),
        (["check", "--memory", "nvshmem"], "is GPU memory"),
    ],
)
def test_bad_options_are_named_before_any_worker_starts(arguments, message, capsys, monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    with pytest.raises(SystemExit) as stop:
        main([*arguments, "--device=cpu"])
    assert message in capsys.readouterr().err + str(stop.value)


def test_the_trace_has_each_contenders_calls(tmp_path):
    path = tmp_path / "trace.json"
    options = [
        "--shape=48x32x64",
        "--op=ag",
        "--only",
        "ring",
        "torch pipelined",
        f"--trace={path}",
    ]
    done, _ = command(tmp_path, "bench", *options)
    assert done.returncode == 0, done.stdout
    events = json.loads(path.read_text())["traceEvents"]

    def within(name):
        outer = next(event for event in events if event.get("name") == name)
        inside = (e for e in events if 0 <= e.get("ts", 0) - outer["ts"] < outer["dur"])
        return Counter(event["name"] for event in inside)

    assert within("ag 48x32x64 bf16")["ring, eager"] == 2
    assert within("ring, eager")["overlap.all_gather_gemm"] == 8
    assert within("torch pipelined, eager")["gloo:all_gather"] == 8 * 4


@pytest.mark.full
def test_the_report_stands_alone_and_says_what_failed(tmp_path):
    path = tmp_path / "page.html"
    options = ["-krs-*-fp32-*ragged", "--require=cublasmp", "--shape=48x32x64", "--rounds=1"]
    host = {"NCCL_HOSTID": "<script>"}
    done = run(1, "-m", "overlap", "report", path, "--device=cpu", *options, **host)
    assert done.returncode == 1, done.stdout
    page = path.read_text()
    for text in ("Failed: Check.", "rank 1    &lt;script&gt;", "FAILED rs-cublasmp", "48×32×64"):
        assert text in page
    assert "<script>" not in page
    assert {source[:14] for source in re.findall('(?:src|href)="(.*?)"', page)} == {
        "data:image/png"
    }
    results = json.loads(html.unescape(re.findall("<pre>(.*?)</pre>", page, re.S)[-1]))
    assert results["Machine"]["versions"]["torch"] == torch.__version__
    assert {each["precision"] for each in results["Comparison"]["records"]} == {
        "bf16",
        "fp8",
        "mxfp8",
    }


def test_the_readme_example_runs(tmp_path):
    example = tmp_path / "example.py"
    example.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    done = torchrun(2, example, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("torch.Size([128, 512])") == 2


@pytest.mark.full
def test_launch_run_prints_the_comparison():
    if not sys.prefix.startswith(str(ROOT)):
        pytest.skip("launch/run would install a second environment; use launch/test")
    done = subprocess.run([ROOT / "launch/run", "--rounds=1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^ (AG|RS) .* eager .*×\s*$", done.stdout, re.M)) == 4
