"""The benchmark's summaries, saved files and plots, on made-up records."""

import json

import pytest
import torch

import overlap
from overlap.bench import plots, reports
from overlap.bench.columns import left_out
from overlap.bench.contenders import Unavailable, first_peer_call
from overlap.cli.main import main
from overlap.workers import World

SMALL, LARGE = (2048, 6144, 1536), (4096, 4096, 4096)


def timed(label, sizes, times, mode="eager", operation="ag", precision="bf16", ranks=2):
    return {
        **dict(zip("mnk", sizes, strict=True)),
        "ranks": ranks,
        "label": label,
        "operation": operation,
        "precision": precision,
        "mode": mode,
        "microseconds": times,
        "skipped": {},
        "emulated": [],
        "bytes_sent": {},
        "auto": {"backend": "fused", "transport": "copies"},
    }


def figures(kind, records):
    found = reports.report_of(kind, "a rig", 2, records)["targets"]
    return {(each["name"], each["precision"], each["mode"]): each for each in found}


def verdict(figure):
    return pytest.approx(figure["measured"]), figure["met"]


def test_small_shapes_are_held_to_the_fastest_peer_and_never_to_our_own_backends():
    found = figures(
        "comparison",
        [
            timed(
                "a", SMALL, {"auto": 10, "plain": 190, "bare p2p": 180, "ring": 1, "cublasmp": 1}
            ),
            timed("b", SMALL, {"auto": 20, "plain": 10, "async-TP": 70}),
            timed("wide hidden", SMALL, {"auto": 10, "plain": 1000}, operation="rs"),
            timed("all-reduce", (8, 8, 8), {"auto": 1000, "plain": 1}, operation="ar"),
            timed("no peer", SMALL, {"auto": 1000, "torch": 1}),
            timed("a", SMALL, {"auto": 102, "plain": 100}, mode="graph"),
            timed("a", SMALL, {"auto": 16, "torch.mm": 10, "plain": 5}, mode="host"),
        ],
    )
    assert {key[::2]: (each["measured"], each["met"]) for key, each in found.items()} == {
        ("small: speed-up, geometric mean", "eager"): (pytest.approx(3), True),
        ("worst time over the best peer's", "eager"): (2, False),
        ("worst time over the best peer's", "graph"): (1.02, True),
        ("small: worst time over torch.mm's", "host"): (1.6, False),
    }


def test_time_above_the_gemm_must_be_at_most_half_of_the_best_peers():
    found = figures(
        "comparison",
        [
            timed("llama3-8b qkv", LARGE, {"gemm": 100, "auto": 190, "plain": 200}),
            timed("llama3-8b mlp in", LARGE, {"gemm": 900, "auto": 909, "async-TP": 1080}),
            timed("other", LARGE, {"gemm": 1, "auto": 1000, "plain": 1000}),
        ],
    )
    summed, mean = (
        found[f"Llama: above the GEMM, {way}", "bf16", "eager"]
        for way in ("times summed", "mean share")
    )
    assert (verdict(summed), summed["at_most"]) == ((0.099, True), pytest.approx(0.14))
    assert (verdict(mean), mean["at_most"]) == ((0.455, False), pytest.approx(0.3))


def test_fp8_training_is_held_to_the_best_bf16_peer_of_the_same_part():
    def step(label, precision, times):
        return {"label": label, "precision": precision, "microseconds": times}

    found = figures(
        "training",
        [
            step("x mlp", "bf16", {"overlap.nn": 100, "DTensor": 150, "Megatron-Core": 130}),
            step("x mlp", "fp8", {"overlap.nn": 100}),
            step("x block", "bf16", {"overlap.nn": 20, "DTensor": 10}),
        ],
    )
    assert [verdict(each) for each in found.values()] == [(1.3, True), (1.3, False), (0.5, False)]


def test_slow_link_targets_depend_on_form_operation_and_backend(capsys):
    def crossing(form, operation, hidden, over_floor):
        names = ("ring", "fused copies", "auto")
        record = timed(form, LARGE, dict.fromkeys(("gemm", "transfer", *names), 1))
        record |= {"form": form, "operation": operation, "bytes_sent": 1, "emulated": False}
        record["hidden"] = dict.fromkeys(names, hidden)
        record["over_floor"] = dict.fromkeys(names, over_floor)
        return record

    records = [crossing("widened", operation, 0.92, 9) for operation in ("ag", "rs")]
    records += [crossing("scaled", "ag", 0, 1), crossing("scaled", "rs", 0, 1.44)]
    found = reports.shown("slow link", "a rig", 8, records)["targets"]
    assert {each["name"]: verdict(each) for each in found if each["met"] is not None} == {
        "widened AG 4096×4096×4096: ring hides": (0.92, True),
        "widened RS 4096×4096×4096: ring hides": (0.92, True),
        "widened AG 4096×4096×4096: auto hides": (0.92, False),
        "widened RS 4096×4096×4096: auto hides": (0.92, True),
        "scaled: auto over max(GEMM, transfer)": (1.2, False),
    }
    assert "auto: fused copies" in capsys.readouterr().out


def test_the_fused_gemm_is_summarised_apart_from_other_kernels(capsys):
    def contest(precision, theirs, tiles):
        record = {"label": "x", "shape": LARGE, "mode": "graph", "baseline": "y", "target": None}
        times = {"ours": 100, "baseline": theirs}
        return {**record, "precision": precision, "tiles": tiles, "microseconds": times}

    records = [contest("bf16", 81, {"64x128": 123.4}), contest("bf16", 121, {})]
    records += [contest("fp8", 94, {}), contest(None, 1, {})]
    found = reports.shown("kernels", "a rig", 1, records)["targets"]
    assert list(map(verdict, found)) == [(0.99, True), (0.81, False), (0.94, True), (0.94, None)]
    assert "123.4" in capsys.readouterr().out


def test_saved_runs_are_merged_and_drawn_without_ranks(tmp_path):
    def saved(name, ranks, auto):
        record = timed("llama3-8b qkv", LARGE, {"gemm": 8, "auto": auto, "plain": 20}, ranks=ranks)
        runs = [reports.report_of("comparison", "a rig", ranks, [record]), {"error": "it hung"}]
        (tmp_path / name).write_text(json.dumps({"runs": runs}))
        return str(tmp_path / name)

    files = [saved("old.json", 2, 40), saved("four.json", 4, 16), saved("new.json", 2, 10)]
    merged, folder = tmp_path / "merged.json", tmp_path / "plots"
    assert main(["bench", "--from", *files, f"--plot={folder}", f"--json={merged}"]) == 0
    loaded = reports.load([merged])
    autos = [[each["microseconds"]["auto"] for each in report["records"]] for report in loaded]
    assert autos == [[10], [16]]
    assert {path.name for path in folder.iterdir()} == {"speed-up.png", "above-floor.png"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("{", "is not from overlap bench"),
        ('{"runs": [{"ok": true, "cases": []}]}', "is not from overlap bench"),
        ('{"runs": [{"error": "it hung"}]}', "no finished measurement"),
    ],
)
def test_a_file_that_holds_no_benchmark_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "run.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(["bench", "--from", str(tmp_path / "run.json")])


def test_plotting_without_matplotlib_is_refused_before_any_timing(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="--plot needs matplotlib"):
        main(["bench", "--device=cpu", f"--plot={tmp_path}"])


def test_skip_narrows_only_and_both_take_groups():
    names = {"auto", "ring", "plain", "DTensor", "async-TP", "overlap.dtensor compiled"}
    assert names - left_out(["compiled"], ["auto", "peers"]) == {"auto", "plain", "DTensor"}
    assert left_out(["ring"], []) == {"ring"}


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (NotImplementedError("no such kernel"), Unavailable),
        (torch.OutOfMemoryError("full"), torch.OutOfMemoryError),
        (overlap.PeerError("late"), overlap.PeerError),
    ],
)
def test_a_peer_is_skipped_for_a_missing_feature_but_not_for_a_fault(error, outcome):
    def call():
        raise error

    with pytest.raises(outcome, match=str(error)):
        first_peer_call(World(0, 1, torch.device("cpu")), call)
