"""The `launcher.*` settings of a sweep."""

from dataclasses import dataclass

from recframe.settings import setting


@dataclass
class LauncherConfig:
    jobs: int | None = setting(
        None, "Maximum concurrent jobs; null: what GPUs, cores and memory allow.", at_least=1
    )
    jobs_per_gpu: int | None = setting(
        None, "Maximum jobs on one GPU; null: what its memory and the cores allow.", at_least=1
    )
    threads: int | None = setting(
        None, "Threads of a job; null: $OMP_NUM_THREADS, or its share of the cores.", at_least=1
    )
    scheduler: str | None = setting(
        None, "For launcher=dask, such as tcp://head:8786; null: a cluster on this machine."
    )
