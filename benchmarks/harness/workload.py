"""What a run consists of."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """Tasks numbered from 0, dealt in turn to the categories `k0`, `k1` and so on."""

    tasks: int = 0
    categories: int = 1
    ordered: bool = False  # whether a peer keeps order too; queued always does
    sleep: float = 0  # seconds that each task takes
    concurrency: int | None = None  # a peer's batch size or limit, if not its best for no-ops
    seconds: float = 60  # stop here, and take the rate so far
    stop_after: int | None = None  # likewise, in tasks
    model: str = "bench.task"  # for queued, when the tasks are inserted with SQL
    prefix: str = "k"  # likewise; one that ends in a colon makes the categories one family
    fails: bool = False  # whether every task raises
    after_id: int = 0  # rows up to this id are only the backdrop
