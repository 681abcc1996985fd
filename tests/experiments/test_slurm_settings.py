"""What a sweep passes to sbatch."""

import os

import pytest

from recframe.artifacts.job_directory import JobDirectory
from recframe.config.compose import ConfigComposer
from recframe.config.grid import SweepGrid
from recframe.experiments.sweep import open_sweep
from recframe.experiments.worker import train_model

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the mock of SLURM is a shell script")

ALLOCATION_VARIABLES = {
    "SLURM_JOB_ID": "3",
    "SLURM_CPU_BIND": "quiet,mask_cpu:0x3",
    "SLURM_MEM_PER_CPU": "1000",
    "SLURM_STEP_ID": "0",
    "SLURMD_NODENAME": "node1",
    "SRUN_CPUS_PER_TASK": "2",
    "SBATCH_MEM_BIND": "local",
    "PMIX_RANK": "0",
    "CUDA_VISIBLE_DEVICES": "3",
    "LOCAL_RANK": "0",
}
USER_VARIABLES = {"SLURM_CONF": "/opt/slurm.conf", "SBATCH_ACCOUNT": "lab", "SHOP_REGION": "eu"}


@pytest.fixture
def submit(workspace, cluster, monkeypatch):
    """Submit one job, and return the lines of its script and the environment of sbatch."""
    cluster(sbatch='cp "$1" script; env >environment; echo Submitted batch job 7', scancel="")
    monkeypatch.setenv("PATH", workspace.env["PATH"])
    monkeypatch.chdir(workspace.directory)

    def submit_job(*overrides):
        settings = ["launcher=slurm", "model=poprec", "data.customers=50", *overrides]
        grid = SweepGrid(ConfigComposer("train"), settings)
        with open_sweep("my grid", grid.get_launch_settings()) as sweep:
            job = sweep.create_job(JobDirectory(sweep.directory / "job"), grid.first, train_model)
            sweep.start([grid.first], "title", job_count=1)
            sweep.executor.submit([job])
        environment = dict(line.partition("=")[::2] for line in workspace.read_lines("environment"))
        return workspace.read_lines("script"), environment

    return submit_job


def test_sbatch_inherits_the_users_variables_but_not_the_allocations(submit, monkeypatch):
    for name, value in (ALLOCATION_VARIABLES | USER_VARIABLES).items():
        monkeypatch.setenv(name, value)
    _, environment = submit("+hydra.job.env_set.SLURM_HINT=nomultithread")
    assert not environment.keys() & ALLOCATION_VARIABLES.keys()
    assert environment.items() >= (USER_VARIABLES | {"SLURM_HINT": "nomultithread"}).items()
    assert os.environ.items() >= (ALLOCATION_VARIABLES | USER_VARIABLES).items()


@pytest.mark.parametrize(
    ("options", "expected_threads", "expected_cpu_options"),
    [
        ([], 1, ["cpus-per-task=1"]),
        (["cpus_per_task=4"], 4, ["cpus-per-task=4"]),
        (["additional_parameters.cpus-per-task=6"], 6, ["cpus-per-task=6"]),
        (["cpus_per_gpu=16"], 16, ["cpus-per-gpu=16"]),
        (["cpus_per_gpu=16", "gpus_per_node=1"], 16, ["cpus-per-gpu=16"]),
        (["cpus_per_gpu=8", "gpus_per_task=2"], 16, ["cpus-per-gpu=8"]),
        (["cpus_per_gpu=8", "gres=gpu:a100:3"], 24, ["cpus-per-gpu=8"]),
        (["additional_parameters.cpus-per-gpu=5", "gres=gpu:h100"], 5, ["cpus-per-gpu=5"]),
    ],
)
def test_a_job_has_a_name_and_a_thread_for_each_cpu(
    submit, options, expected_threads, expected_cpu_options
):
    script, environment = submit(*(f"++hydra.launcher.{option}" for option in options))
    assert environment["OMP_NUM_THREADS"] == str(expected_threads)
    cpu_options = [line.removeprefix("#SBATCH --") for line in script if "--cpus-per" in line]
    assert cpu_options == expected_cpu_options
    assert "#SBATCH --job-name=recframe-my-grid" in script


@pytest.mark.parametrize("key", ["hydra.launcher.name", "hydra.job.name"])
def test_the_users_job_name_is_kept(submit, key):
    assert "#SBATCH --job-name=nightly" in submit(f"{key}=nightly")[0]
