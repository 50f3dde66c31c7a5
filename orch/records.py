"""The plain records that orch stores, prints as JSON and returns from its API."""

import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field

from orch.kinds import KINDS, RunKind
from orch.settings import Geometry, Settings

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Verdict = Literal["ok", "error", "unknown"]
SumOrder = Literal["rank-order", "same-on-all-ranks", "differs"]
Seats = Sequence[tuple[str, int]]  # for each agent, its node's id and how many ranks it hosts
UNFINISHED = ("queued", "running")
_SILENCE_SECONDS = 20  # after which a dispatcher is reported as missing


class Finding(Struct, frozen=True, kw_only=True):
    """One fault or warning. It names the first place, and `ranks` has every rank where it repeats."""

    severity: Literal["error", "warning"]
    kind: str
    rank: int
    threadblock: int | None
    op: int | None
    message: str
    ranks: tuple[int, ...]
    size_bytes: int | None = None  # a size that shows it, if not every size does
    source: str | None = None  # FILE:LINE, in a plan written in Python or XML


class Report(Struct, frozen=True):
    plan: str  # the path as given
    verdict: Verdict
    findings: list[Finding]
    sum_order: SumOrder | None = None  # None if nothing is summed, or if the verdict is `error`


class Gpu(Struct, frozen=True):
    model: str
    uuid: str
    memory_bytes: int
    driver: str | None = None


class AgentInfo(Struct, frozen=True, kw_only=True):
    """Where some ranks ran, and on what."""

    host: str
    node: str  # Ray's id: one host can run several nodes
    gpu: Gpu | None
    versions: dict[str, str]
    nccl_settings: dict[str, str]  # the NCCL_* variables, if NCCL was used
    ranks: tuple[int, ...] = ()
    island: int = 0

    @property
    def software(self) -> dict[str, str]:
        return self.versions | ({"driver": self.gpu.driver} if self.gpu and self.gpu.driver else {})


class Telemetry(Struct, frozen=True, kw_only=True):
    """What NVML saw of one GPU during a run. None stands for a reading that the GPU lacks."""

    uuid: str
    samples: int
    lowest_sm_mhz: int | None
    highest_sm_mhz: int | None
    peak_watts: float | None
    peak_celsius: int | None
    throttled_by: list[str]
    ecc_errors: int | None  # new ones
    most_processes: int | None  # that used it at once, the run's own agents included


class HostSpan(Struct, frozen=True, array_like=True):
    name: str
    rank: int | None  # the first of its agent's, or None for the driver
    start_ns: int
    end_ns: int
    correlation_id: int


class NcclChoice(Struct, frozen=True):
    """How NCCL runs a collective. Left empty, it is up to NCCL."""

    algorithm: str | None = None
    protocol: str | None = None
    channels: int | None = None

    def __str__(self) -> str:
        return f"{self.algorithm}/{self.protocol}/c{self.channels}" if self.algorithm else "default"


class NcclDefault(Struct, frozen=True):
    collective: str
    from_bytes: int  # up to the next one's
    algorithm: str
    protocol: str


class NcclDefaults(Struct, frozen=True):
    """What NCCL chooses by itself in one setting."""

    nodes: int  # as NCCL counts them
    ranks: int
    choices: list[NcclDefault]  # by collective and size


class Result(Struct, frozen=True, kw_only=True):
    """One size. A size with wrong elements has no times."""

    size_bytes: int
    dtype: str
    inplace: bool
    time_us: float | None = None
    p99_us: float | None = None
    algbw_gbps: float | None = None
    busbw_gbps: float | None = None
    wrong: int | None = 0  # None in an imported result that was not checked
    samples: int = 0
    launches_per_sample: int = 0
    threads: int | None = None  # per block, as launched
    agent_times_us: tuple[float, ...] = ()  # the median of each of the run's agents
    candidate: str | None = None  # the settings that --tuned chose
    exchanges: int = 0  # between islands, in one launch
    crossing_bytes: int = 0
    nccl_time_us: float | None = None
    nccl_busbw_gbps: float | None = None
    speedup: float | None = None  # over NCCL, only if each rank had its own GPU
    algorithm: str | None = None  # these three are what NCCL's own collective used
    protocol: str | None = None
    channels: int | None = None


class Skipped(Struct, frozen=True):
    size_bytes: int
    reason: str


class AttemptKey(NamedTuple):
    run_id: int
    number: int


class Attempt(Struct, frozen=True, kw_only=True):
    number: int
    started_at: datetime
    finished_at: datetime | None
    cause: str | None  # why it ended, unless it succeeded
    job: str | None  # its Ray Job, if the service ran it


class Run(Struct, frozen=True, kw_only=True):
    id: int
    state: State
    plan: str  # its name
    plan_path: str
    plan_digest: str
    collective: str
    ranks: int
    backend: str | None  # None until the run is placed
    gpus_used: int
    nodes: int
    tags: list[str]
    error: str | None
    results: list[Result]
    skipped: list[Skipped]
    verdict: Verdict | None  # None if the checker was skipped
    findings: list[Finding]
    notes: list[str]  # how the plan was carried out, where that is not obvious
    agents: list[AgentInfo]
    telemetry: list[Telemetry]
    settings: Settings
    created_at: datetime
    finished_at: datetime | None
    kind: str = "plan"
    method: str | None = None  # how its times were taken
    attempts: list[Attempt] = field(default_factory=list)
    user: str | None = None  # None in a run from before this was recorded
    hosts: list[str] = field(default_factory=list)
    measured_at: datetime | None = None  # when it was created, if nothing better is known

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"{self.kind!r} is not a kind of run that this orch knows")

    @property
    def date(self) -> datetime:
        return self.measured_at or self.created_at

    @property
    def traits(self) -> RunKind:
        return KINDS[self.kind]

    @property
    def peak_busbw_gbps(self) -> float | None:
        return max((result.busbw_gbps for result in self.results if result.busbw_gbps is not None), default=None)

    @property
    def gpu_models(self) -> str:
        return ", ".join(sorted({agent.gpu.model for agent in self.agents if agent.gpu}))


class Trial(Struct, frozen=True, kw_only=True):
    """One candidate at one size. Only an `ok` one has a time, and the others have a reason."""

    candidate: str
    size_bytes: Annotated[int, Meta(gt=0)]
    time_us: Annotated[float, Meta(gt=0, le=sys.float_info.max)] | None = None  # a NaN would win every ranking
    ordinary_time_us: Annotated[float, Meta(gt=0, le=sys.float_info.max)] | None = None
    status: Literal["ok", "wrong", "unsupported", "failed"]
    best_so_far: bool = False
    reason: str | None = None
    chosen: bool = False  # its plan's best at this size, when timed again beside the default
    dtype: str
    plan_digest: str
    threads: int
    split: int
    packet: str
    algorithm: str | None = None  # these three are what NCCL's own collective used
    protocol: str | None = None
    channels: int | None = None

    @property
    def is_nccl(self) -> bool:
        return not self.threads

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.threads, self.split, self.packet)


class Node(Struct, frozen=True):
    id: str  # empty for orch's own Ray, which has not started yet
    host: str
    names: frozenset[str]
    cpus: int
    gpus: int
    free_cpus: int
    free_gpus: int


class Service(Struct, frozen=True):
    """What a dispatcher tells every other command, through the database."""

    host: str
    process: str  # its keeper
    joined: str | None  # the address that `up` was given. None: orch started this Ray
    address: str
    dashboard: str
    metrics: str
    nodes: list[Node]
    silent_s: float = 0  # since its last heartbeat
    restarts: int = 0  # of the dispatcher or orch's own Ray, since `up`
    last_restart: str | None = None  # its time and cause
    trouble: str | None = None  # what keeps the dispatcher from part of its work right now
    autoscales: bool = False
    allowed_env: tuple[str, ...] = ()  # what --env may set, beside the usual

    @property
    def is_silent(self) -> bool:
        return self.silent_s > _SILENCE_SECONDS
