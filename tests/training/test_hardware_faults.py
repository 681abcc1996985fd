"""GPUs that do not work and memory that runs out, with torch's results and the cgroups mocked."""

import json

import pytest
import torch

from recframe.nn.embedding import AdagradEmbedding
from recframe.ranking import Ranker
from recframe.runtime import memory
from recframe.training import devices

SMALL = "data.customers=100", "model.dim=8", "model.epochs=1", "baselines=[]", "probes.count=0"
GB = 10**9


def create_failing_function(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


@pytest.fixture
def listed_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_under_an_old_driver_auto_says_why_and_cuda_fails(cli, here, listed_gpu, monkeypatch):
    cause = "The NVIDIA driver on your system is too old"
    monkeypatch.setattr(
        torch.cuda, "init", create_failing_function(RuntimeError(f"{cause}.\nMore."))
    )
    assert f"cannot be used: {cause}.\n" in cli("train", "trainer.accelerator=cuda", status=2).err
    printed = cli("train", "model=poprec", "data.customers=100", "output=run")
    assert f"cpu. The GPU cannot be used: {cause}" in printed.out
    assert json.loads((here / "run/metrics.json").read_text())["device_name"] == "cpu"


def test_a_gpu_that_torch_has_no_kernels_for_is_detected(listed_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(
        torch, "ones", create_failing_function(RuntimeError("CUDA error: no kernel image"))
    )
    assert devices.diagnose_gpu(0) == "CUDA error: no kernel image"
    assert devices.diagnose_gpu(1) == "torch sees no GPU 1"


def test_running_out_of_gpu_memory_says_what_to_lower(cli, monkeypatch):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    monkeypatch.setattr(AdagradEmbedding, "update", create_failing_function(error))
    message = cli("train", *SMALL, status=2).err
    assert "Lower model.batch or model.negatives" in message
    assert "Tried to allocate 2.00 GiB" in message


@pytest.mark.parametrize("command", ["evaluate", "update"])
def test_with_a_saved_model_the_advice_names_the_commands_own_key(cli, monkeypatch, command):
    cli("train", *SMALL, "output=run")
    monkeypatch.setattr(
        Ranker, "top", create_failing_function(torch.OutOfMemoryError("CUDA out of memory."))
    )
    monkeypatch.setattr(AdagradEmbedding, "update", Ranker.top)
    message = cli(command, "run=run", status=2).err
    assert "The GPU ran out of memory. Set accelerator=cpu," in message
    assert "train a smaller model. Lower model.batch" in " ".join(message.split())


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7": GB, "slurm/job_7/step_0": "max", "other": 1}),
        ("0::/", {".": GB}),
        ("5:cpu:/\n4:memory:/job_7/step_0\n0::/", {"memory/job_7": GB, "memory": 2**63}),
    ],
)
def test_the_limit_of_a_container_or_a_job_counts(tmp_path, monkeypatch, membership, files):
    for group, limit in files.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        name = "memory.limit_in_bytes" if group.startswith("memory") else "memory.max"
        (tmp_path / group / name).write_text(f"{limit}\n")
    (tmp_path / "own").write_text(membership)
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_memory_limit() == GB


@pytest.mark.parametrize(
    ("history_count", "item_count", "expected"),
    [(20_000, 12_000, "cpu"), (20_000, 200_000, "cuda"), (1_000_000, 50, "cuda")],
)
def test_only_a_large_ranking_starts_the_gpu(monkeypatch, history_count, item_count, expected):
    monkeypatch.setattr(devices, "diagnose_gpu", lambda index, run_kernel: None)
    assert devices.select_scoring_device(history_count, item_count).type == expected
    monkeypatch.setattr(devices, "diagnose_gpu", lambda index, run_kernel: "No driver")
    assert devices.select_scoring_device(history_count, item_count).type == "cpu"


def test_sparse_counts_are_checked_against_the_host(cli, monkeypatch):
    on_host_flags = []
    monkeypatch.setattr(
        "recframe.training.job.FitJob.require_memory",
        lambda self, size, advice, on_host=False: on_host_flags.append(on_host),
    )
    cli("train", "model=transitions", "data.customers=100", "baselines=[]")
    assert set(on_host_flags) == {True}


def test_a_precision_that_the_caller_has_set_for_one_backend_is_kept(cli):
    with devices.set_matmul_precision():  # which undoes the next line afterwards
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        cli("train", *SMALL)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"
        with devices.wrap_lightning_call():
            assert torch.get_float32_matmul_precision() == "high"
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_small_evaluation_does_not_start_the_gpu(cli, monkeypatch):
    cli("train", *SMALL, "output=run")
    monkeypatch.setattr(devices, "diagnose_gpu", lambda *_, **__: pytest.fail("CUDA was started."))
    cli("evaluate", "run=run")
