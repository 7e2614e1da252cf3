import itertools
import json
import re
import time

import pytest
import torch
from PIL import Image
from small_models import resnet, small_model

import warpgather as wg
from benchmarks import (
    chart,
    dcn,
    layers,
    lsh_scaling,
    lsh_scaling_chart,
    max_pool2d_variations,
    memory,
    models,
    ms_deform_attn,
    peer_calls,
    sparse4d,
    sweep,
    timing,
    workloads,
)
from benchmarks.__main__ import main
from benchmarks.interface import OURS, Call, Peer
from benchmarks.tables import distinct, select


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the benchmark on a tiny workload, with extra peers."""
    monkeypatch.setitem(workloads.MSDA, "hub_base", (2, [(9, 12), (4, 6)], 30, 4, "uniform"))
    known = {peer.name: peer for peer in ms_deform_attn.OPERATOR.peers}

    def run_with(device, *extra, options=()):
        peers = [known[OURS], known["grid_sample"], *extra]
        monkeypatch.setattr(ms_deform_attn.OPERATOR, "peers", peers)
        chosen = ["--workloads", "hub_base", "--runs", "3", *options]
        main(["--device", device, *chosen, "--out", str(tmp_path)])
        results = json.loads((tmp_path / f"{device}.json").read_text())
        return results, (tmp_path / f"{device}.md").read_text()

    return run_with


def scaled_peer(name, *factors):
    """A setting for each factor, which the right result is multiplied by."""

    def prepare(case):
        shapes = case.constants["spatial_shapes"]

        def call(factor):
            def function(value, *samples):
                return wg.ms_deform_attn(value, shapes, *samples) * factor

            return Call(function, case.inputs, form=f"times {factor}")

        return [call(factor) for factor in factors]

    return Peer(name, lambda: prepare)


def test_a_run_writes_times_errors_a_table_and_can_be_drawn(device, run, tmp_path, capsys):
    results, table = run(device.type)
    records = results["operators"]["ms_deform_attn"]["records"]
    assert len(records) == 8
    assert all(record["time"] > 0 and 0 < record["error"] < 6e-3 for record in records)
    assert table.count("| hub_base |") == 4
    for columns in ("| floor | plain sum |", "| floor | repeatable |"):
        assert table.count(columns) == (2 if device.type == "cuda" else 0)
    assert "[2/2] hub_base, 16-bit" in capsys.readouterr().out
    results["operators"]["ms_deform_attn"]["baseline"] = "grid_sample"
    chart.draw(results, tmp_path / "chart.png")
    assert Image.open(tmp_path / "chart.png").width > 500


@pytest.mark.parametrize(
    ("operator", "workload", "peer"),
    [
        ("dcn", "internimage_stage1", "grid_sample"),
        ("geometric_kernel_attn", "maptr_24", "gather"),
        ("deformable_aggregation", "sparse4d_infer", "grid_sample"),
    ],
)
def test_an_operator_beside_its_plain_form(device, monkeypatch, tmp_path, operator, workload, peer):
    monkeypatch.setitem(workloads.DCN, "internimage_stage1", (2, 7, 10, 3))
    monkeypatch.setitem(workloads.GEOMETRIC, "maptr_24", (2, 50, (5, 7)))
    monkeypatch.setitem(workloads.AGGREGATION, "sparse4d_infer", (2, 20, 5))
    monkeypatch.setattr(workloads, "CAMERA", [(8, 22), (4, 11), (2, 6), (1, 3)])
    chosen = ["--workloads", workload, "--peers", peer, "--runs", "1"]
    main(["--device", device.type, *chosen, "--out", str(tmp_path)])
    operators = json.loads((tmp_path / f"{device.type}.json").read_text())["operators"]
    assert list(operators) == [operator]
    records = operators[operator]["records"]
    assert len(records) == 8
    assert all(record["time"] > 0 and 0 < record["error"] < 6e-3 for record in records)


def test_gradients_of_offsets_at_whole_pixels_are_not_compared(monkeypatch):
    monkeypatch.setitem(workloads.DCN, "internimage_stage1", (1, 4, 5, 1))
    case = dcn.OPERATOR.case("internimage_stage1", torch.device("cpu"), torch.float32)
    case.inputs[1][0, 0, 0, :4] = torch.tensor([0, -1e-7, 2 + 1e-6, 1e-3])
    mask = dcn.OPERATOR.truth(case).masks[1]
    assert (~mask).flatten().nonzero().flatten().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("queries", "most", "count"), [(3136, 56, 56), (196, 16, 14), (22223, 8, 1), (196, 0, 1)]
)
def test_a_peers_block_stays_within_an_image(queries, most, count):
    assert peer_calls.queries_for_a_block(queries, most) == count


def test_the_models_have_their_own_heads_channels_and_queries(monkeypatch, tmp_path):
    sizes = (1, [(4, 5)], [(6, 6), (3, 3)], 3, "wide", 16, 14)
    monkeypatch.setitem(workloads.MODELS, "adapter_extract", sizes)
    tensors = workloads.msda("adapter_extract")
    assert tensors["value"].shape == (1, 20, 16, 14)
    assert tensors["attention_weights"].shape == (1, 45, 16, 1, 3)
    chosen = ["--workloads", "adapter_extract", "--peers", "--runs", "1"]
    main(["--device", "cpu", *chosen, "--out", str(tmp_path)])
    assert (tmp_path / "cpu.md").read_text().count("| adapter_extract |") == 4


@pytest.fixture
def short_lsh_workloads(monkeypatch):
    for name, (*_, hashes, pull) in list(workloads.LSH.items()):
        monkeypatch.setitem(workloads.LSH, name, (2, 600, hashes, pull))


@pytest.mark.usefixtures("short_lsh_workloads")
def test_exact_attention_is_timed_beside_lsh_attention_but_has_no_error(device, tmp_path):
    exact = "scaled_dot_product_attention"
    chosen = ["--workloads", "yoso_4k_clustered", "--peers", exact, "--runs", "1"]
    main(["--device", device.type, *chosen, "--out", str(tmp_path)])
    results = json.loads((tmp_path / f"{device.type}.json").read_text())
    records = results["operators"]["lsh_attention"]["records"]
    assert [record["time"] > 0 for record in records] == [True] * 8
    assert all(0 < record["error"] < 6e-3 for record in select(records, peer=OURS))
    assert not any("error" in record for record in select(records, peer=exact))
    row = r"^\| yoso_4k_clustered \| [\d.]+ \(\S+\) \| [\d.]+ \|"
    assert len(re.findall(row, (tmp_path / f"{device.type}.md").read_text(), re.MULTILINE)) == 4


@pytest.mark.usefixtures("short_lsh_workloads")
def test_lsh_scaling_is_measured_and_drawn(device, tmp_path):
    lsh_scaling.main(["--device", device.type, "--tokens", "64", "256", "--out", str(tmp_path)])
    results = json.loads((tmp_path / f"lsh_scaling_{device.type}.json").read_text())
    short, long = (select(results["costs"], tokens=tokens) for tokens in (64, 256))
    assert len(short) == len(long) == 6
    for less, more in zip(short, long, strict=True):
        assert less["time"] > 0
        assert 0 < less["bytes"] < more["bytes"]
    for workload in workloads.LSH:
        errors = [record["error"] for record in select(results["errors"], workload=workload)]
        assert errors == sorted(errors, reverse=True)
        assert 0 < errors[-1] < errors[0] / 2
    lsh_scaling_chart.draw([results], tmp_path / "chart.png")
    assert Image.open(tmp_path / "chart.png").width > 500


@pytest.fixture
def small_pooling_workloads(monkeypatch):
    monkeypatch.setattr(workloads, "POOL", {"alexnet_ceil": ((4, 8, 56, 55), 3, 2, 0, True)})
    monkeypatch.setattr(max_pool2d_variations, "OTHERS", {})
    monkeypatch.setattr(timing, "_FLUSH_BYTES", 1 << 22)


@pytest.mark.usefixtures("small_pooling_workloads")
def test_pooling_has_a_floor_on_each_device(device, tmp_path):
    chosen = ["--workloads", "alexnet_ceil", "alexnet_ceil_nhwc", "--peers", "eager", "--runs", "1"]
    main(["--device", device.type, *chosen, "--out", str(tmp_path)])
    results = json.loads((tmp_path / f"{device.type}.json").read_text())
    ours = select(results["operators"]["max_pool2d"]["records"], peer=OURS)
    assert [record["floor"] > 0 for record in ours] == [True] * 8
    assert [record["error"] for record in select(ours, pass_="forward")] == [0] * 4


@pytest.mark.usefixtures("small_pooling_workloads")
def test_pooling_variations(device, capsys):
    max_pool2d_variations.main(["--device", device.type, "--runs", "1"])
    assert len(re.findall(r"\| \d+ / \d+", capsys.readouterr().out)) == 8


def test_peak_memory_counts_what_is_held_at_once(device):
    def two_at_a_time():
        for _ in range(3):
            torch.empty(1000, device=device).clone()

    assert memory.peak_bytes(two_at_a_time, device) == 8000


def test_absent_and_wrong_peers_are_listed_and_not_timed(run):
    absent = Peer("absent", lambda: __import__("no_such_peer"))
    peers = (
        absent,
        scaled_peer("wrong", 1.1),
        scaled_peer("mixed", 2, 1),
        scaled_peer("broken", None),
    )
    results, table = run("cpu", *peers)
    records = select(results["operators"]["ms_deform_attn"]["records"], precision="float32")
    assert [record.get("time") for record in select(records, peer="wrong")] == [None, None]
    assert [record["form"] for record in select(records, peer="mixed")] == ["times 1"] * 2
    assert "absent is absent: No module named 'no_such_peer'" in table
    assert "wrong has no time for hub_base, float32: wrong: error 1.0e-01" in table
    assert "broken has no time for hub_base, float32: TypeError" in table


def test_our_own_wrong_result_stops_the_run(run, monkeypatch, tmp_path):
    right = wg.ms_deform_attn
    monkeypatch.setattr(wg, "ms_deform_attn", lambda *a, **k: right(*a, **k) * 1.0001)
    with pytest.raises(SystemExit, match="warpgather is wrong"):
        run("cpu")
    assert not (tmp_path / "cpu.json").exists()


def test_a_resumed_run_measures_only_what_is_missing(device, run, capsys):
    first, _ = run(device.type, options=["--resume", "--precisions", "16-bit"])
    capsys.readouterr()
    both, table = run(device.type, options=["--resume"])
    assert re.findall(r"^\[.*\] (.*) \(", capsys.readouterr().out, re.MULTILINE) == [
        "hub_base, float32"
    ]
    records = both["operators"]["ms_deform_attn"]["records"]
    assert [record["precision"] for record in records[:4]] == ["float32"] * 4
    assert records[4:] == first["operators"]["ms_deform_attn"]["records"]
    assert both["copy_gb_per_second"] == first["copy_gb_per_second"]
    assert table.count("| hub_base |") == 4


def test_a_run_can_be_resumed_without_a_peer(run):
    greedy = scaled_peer("greedy", 1)
    run("cpu", greedy, options=["--precisions", "float32"])
    results, table = run("cpu", greedy, options=["--resume", "--peers", "grid_sample"])
    records = select(results["operators"]["ms_deform_attn"]["records"], peer="greedy")
    assert ["time" in record for record in records] == [True, True, False, False]
    assert "greedy has no time for hub_base, 16-bit: left out" in table


def test_a_run_without_peers(run):
    results, table = run("cpu", options=["--peers"])
    assert distinct(results["operators"]["ms_deform_attn"]["records"], "peer") == [OURS]
    assert table.count("| hub_base |") == 4


def test_a_run_starts_afresh_unless_it_is_resumed(run):
    run("cpu", options=["--precisions", "16-bit"])
    results, _ = run("cpu", options=["--precisions", "float32"])
    assert distinct(results["operators"]["ms_deform_attn"]["records"], "precision") == ["float32"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"runs": 3', '"runs": 4', "runs must be 4, as in .*cpu.json, but this run has 3"),
        ('"hardware": "', '"hardware": "another ', "hardware must be 'another "),
        ('"software": "', '"software": "another ', "software must be 'another "),
        ('"peer": "grid_sample"', '"peer": "another"', "peers of ms_deform_attn must be .*another"),
        ("{", "", "cpu.json must be JSON"),
    ],
)
def test_another_kind_of_run_is_not_resumed(run, tmp_path, old, new, message):
    run("cpu", options=["--precisions", "float32"])
    path = tmp_path / "cpu.json"
    stored = path.read_text().replace(old, new)
    path.write_text(stored)
    with pytest.raises(SystemExit, match=f"--resume: .*{message}"):
        run("cpu", options=["--resume"])
    assert path.read_text() == stored


@pytest.mark.parametrize(
    ("quick_calls", "seconds"), [(0, 0.02), (3, 0.003)], ids=["always", "once calibrated"]
)
def test_gpu_times_leave_out_a_slow_host_and_cpu_times_do_not(device, quick_calls, seconds):
    ones = torch.ones(8, device=device).mul_(1)
    calls = itertools.count()

    def slow_on_the_host():
        if next(calls) >= quick_calls:
            time.sleep(seconds)
        ones.mul_(1)

    [microseconds] = timing.median_times([slow_on_the_host], device, runs=9)
    assert (microseconds < 1000) == (device.type == "cuda")


def test_on_the_cpu_a_peer_that_is_mostly_delayed_gets_its_fastest_run(run):
    calls = itertools.count()

    def prepare(case):
        def function(value, *samples):
            time.sleep(0.05 if next(calls) % 5 else 0)
            return wg.ms_deform_attn(value, case.constants["spatial_shapes"], *samples)

        return [Call(function, case.inputs)]

    results, _ = run("cpu", Peer("delayed", lambda: prepare), options=["--precisions", "float32"])
    records = results["operators"]["ms_deform_attn"]["records"]
    assert select(records, peer="delayed", pass_="forward")[0]["time"] < 50_000


@pytest.fixture
def run_models(monkeypatch, tmp_path):
    """On a small model of the same family."""

    def small(model):
        if model.family == "Sparse4D":
            return sparse4d.Sparse4D(resnet([1, 2, 3, 4]), anchors=20, layers=2)
        return small_model(model.family, num_labels=80)[0]

    monkeypatch.setattr(models, "_built", small)

    def run_on(name, device, *more):
        options = ["--device", device, "--size", "96", "96", "--seconds", "0", "--batch", "2"]
        models.main([*options, *more, "--models", name, "--out", str(tmp_path)])
        return json.loads((tmp_path / f"models_{device}.json").read_text())["models"]

    return run_on


@pytest.mark.parametrize("name", ["Grounding DINO", "Mask2Former", "Sparse4D"])
def test_whole_models(run_models, device, name, capsys):
    rows = run_models(name, device.type)
    assert {row["step"].split(",")[0] for row in rows} == {"inference", "training"}
    assert all(min(*row["milliseconds"], *row["bytes"]) > 0 for row in rows)
    assert f"| {name}, 2x96x96 | inference, float32 |" in capsys.readouterr().out


def test_compiled_rows(run_models, monkeypatch, capsys):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function, mode: modes.append(mode) or function)
    rows = run_models("Deformable DETR", "cpu", "--compiled")
    assert [row["step"].endswith("compiled") for row in rows] == [False, False, True, True]
    assert modes == ["reduce-overhead"] * 4
    assert "| training, float32, compiled |" in capsys.readouterr().out


def test_the_layers(device, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(workloads.MSDA, "dino_decoder", (2, [(9, 12)] * 4, 30, 4, "boxes"))
    monkeypatch.setitem(workloads.AGGREGATION, "sparse4d_train", (1, 9, 3))
    monkeypatch.setattr(workloads, "CAMERA", [(8, 22), (4, 11), (2, 6), (1, 3)])
    chosen = ["--workloads", "dino_decoder", "sparse4d_train", "--runs", "1"]
    layers.main(["--device", device.type, *chosen, "--out", str(tmp_path)])
    rows = json.loads((tmp_path / f"layers_{device.type}.json").read_text())["layers"]
    assert [min(row["times"]) > 0 for row in rows] == [True] * 4
    if device.type == "cuda":  # In inference the head trades a few slow kernels for more fast ones.
        assert all(rows[i]["launches"][0] > rows[i]["launches"][1] for i in (0, 1, 3))
    assert "| Sparse4D's head, `sparse4d_train`, with backward |" in capsys.readouterr().out


def test_a_whole_model_with_another_result_is_not_timed(run_models, monkeypatch):
    accelerate = wg.accelerate

    def spoil(model):
        torch.nn.init.normal_(model.class_embed[-1].weight)
        return accelerate(model)

    monkeypatch.setattr(wg, "accelerate", spoil)
    with pytest.raises(RuntimeError, match="the results before and after differ"):
        run_models("Deformable DETR", "cpu")


def test_the_sweep_fits_the_costs_that_made_its_times():
    costs = {"atomic": [2, 3], "bands": [9, 1]}
    records = [
        {
            "case": f"size {size}",
            "precision": "float32",
            "samples": size,
            "work": {name: [1, size] for name in costs},
            "times": {"forward": 1, "backward": 2 + 3 * size}
            | {name: start + each * size for name, (start, each) in costs.items()},
        }
        for size in (1, 2, 12)
    ]
    table = sweep.fit(records)
    assert all(table[name] == pytest.approx(costs[name]) for name in costs)
    assert sweep.regrets(records, table) == [1, 1, 1]
    assert sweep.regrets(records, {"atomic": [0, 0], "bands": [1, 1]}) == [1, 1, 38 / 21]
    assert "worst 1.81" in sweep.report(records)


def test_the_sweep_refuses_a_name_that_no_case_has(capsys):
    with pytest.raises(SystemExit):
        sweep.main(["--only", "colours"])
    assert "--only must be part of a name" in capsys.readouterr().err
