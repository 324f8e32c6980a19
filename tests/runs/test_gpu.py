"""A GPU learns what the CPU does, on the CUDA graph path. Run with `pytest -m gpu`."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import opecast
from opecast.cli import main
from opecast.lightning_modules.base import Module
from opecast.utilities import cuda_graphs

ROOT = Path(__file__).parents[2]
PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*/*.yaml")), ids=lambda path: path.stem)
def test_config_reaches_the_cpu_quality_across_a_resume(config, tmp_path, monkeypatch, replays):
    def fit(name, *flags):
        main(["fit", "--config", str(config), "--trainer.default_root_dir", str(tmp_path / name), *flags])
        return pd.read_csv(tmp_path / name / "metrics.csv").ffill().iloc[-1]

    def send_sigterm(module, *_):
        if module.global_step == 37:
            signal.raise_signal(signal.SIGTERM)

    # The published ranker takes minutes on one CPU thread.
    steps = ["--trainer.max_steps=200"] if config.stem == "ranker_paper" else []
    results = {"cpu": fit("cpu", "--trainer.accelerator=cpu", *steps)}
    for precision in PRECISIONS:
        flags = "--trainer.accelerator=gpu", f"--trainer.precision={precision}", *steps
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
            patch.setattr(Module, "on_train_batch_start", send_sigterm)
            fit(precision, *flags)
        results[precision] = fit(precision, *flags)
    results = pd.DataFrame(results).T
    print(config.stem, results.to_string(), sep="\n")
    assert len(replays) > 100
    if "spearman" in results:
        assert results["spearman"].min() >= results["spearman"]["cpu"] - 0.15
    else:
        assert results["held_out_loss"].max() <= results["held_out_loss"]["cpu"] + 0.03


@pytest.mark.parametrize("precision", PRECISIONS)
def test_commands_give_the_cpu_results(precision, commands, tmp_path):
    def read_summaries(name):
        for accelerator, flags in (("gpu", ["--precision", precision]), ("cpu", [])):
            main([*commands(name, tmp_path / name / accelerator), "--accelerator", accelerator, *flags])
            yield json.loads((tmp_path / name / accelerator / "summary.json").read_text())

    gpu, cpu = (summary["targets"]["1"] for summary in read_summaries("assess"))
    assert gpu["value"] == pytest.approx(cpu["value"], abs=cpu["expected_error"])
    assert gpu["aleatoric"] == pytest.approx(cpu["aleatoric"], rel=0.2)
    gpu, cpu = (
        {row["policy"]: row["score"] for row in summary["ranking"]} for summary in read_summaries("rank")
    )
    assert pd.Series(gpu).corr(pd.Series(cpu), method="spearman") > 0.8


@pytest.mark.parametrize("name", ["assess", "rank", "preferences", "fit"])
def test_replayed_steps_equal_eager_steps(name, commands, assert_same_run, tmp_path, monkeypatch, replays):
    flag = "--trainer.accelerator=gpu" if name == "fit" else "--accelerator=gpu"
    main([*commands(name, tmp_path / "replayed"), flag])
    assert len(replays) > 20
    monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda device: False)
    main([*commands(name, tmp_path / "eager"), flag])
    assert_same_run(tmp_path / "replayed", tmp_path / "eager", tolerance=1e-5)


def test_repeated_calls_survive_frequent_garbage_collection(example):
    thresholds = gc.get_threshold()
    gc.set_threshold(50, 2, 2)
    try:
        orders = {tuple(opecast.rank(*example[:2], effort=0.02, accelerator="gpu").order) for _ in range(10)}
    finally:
        gc.set_threshold(*thresholds)
    assert len(orders) == 1


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("assess", "--accelerator=gpu"),
        ("rank", "--accelerator=gpu --precision=bf16-mixed"),
        ("fit", "--trainer.accelerator=gpu --trainer.precision=16-mixed"),
        ("fit", "--trainer.accelerator=gpu --model.members=200 --data.batch_size=4096"),
    ],
    ids=["assess", "rank", "idle_rank", "sharded"],
)
def test_two_nccl_ranks_equal_one_process(name, flags, commands, assert_same_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}".split()
    # With different host ids and no shared transport, NCCL lets two ranks use one GPU.
    environment = os.environ | {f"NCCL_{transport}_DISABLE": "1" for transport in ("IB", "P2P", "SHM")}
    nodes = [
        subprocess.Popen(
            [
                sys.executable,
                *torchrun,
                f"--node-rank={node}",
                "-m",
                "opecast",
                *commands(name, tmp_path / "two"),
                *flags.split(),
            ],
            cwd=ROOT,
            env=environment | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_HOSTID": f"node{node}"},
        )
        for node in range(2)
    ]
    try:
        main([*commands(name, tmp_path / "one"), *flags.split()])
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_run(tmp_path / "one", tmp_path / "two", tolerance=1e-5)
