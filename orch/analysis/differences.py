"""What differs between two runs, other than their results."""

import msgspec
from msgspec import Struct

from orch.phrases import counted
from orch.records import Run

# These change neither what is timed nor how, or show in the placement and the results.
_IMMATERIAL = {"sizes", "dtype", "priority", "retries", "timeout", "min_busbw", "backend", "on", "exclude", "nodes"}


class Difference(Struct, frozen=True):
    what: str
    base: str | None
    run: str | None
    unlike: bool  # whether it makes the two measurements of different things


def _essentials(run: Run) -> dict[str, str | None]:
    return {
        "collective": run.collective,
        "ranks": str(run.ranks),
        "back end": run.backend,
        "GPU model": run.gpu_models or None,
        "placement": f"{counted(run.gpus_used, 'GPU')} on {counted(run.nodes, 'node')}" if run.agents else None,
        "data type": ", ".join(sorted({result.dtype for result in run.results})) or None,
        "method": run.method,
    }


def _circumstances(run: Run) -> dict[str, str | None]:
    facts = {"plan": f"{run.plan} ({run.plan_digest[:8]})", "hosts": " ".join(sorted({a.host for a in run.agents}))}
    seen: dict[str, set[str]] = {}
    for agent in run.agents:
        for name, value in (agent.software | agent.nccl_settings).items():
            seen.setdefault(name, set()).add(value)
    facts |= {name: ", ".join(sorted(values)) for name, values in seen.items()}
    settings = msgspec.structs.asdict(run.settings).items() if run.kind != "import" else ()
    return facts | {f"setting {name}": _text(value) for name, value in settings if name not in _IMMATERIAL}


def _text(value: object) -> str | None:
    return ", ".join(value) or None if isinstance(value, tuple) else None if value is None else str(value)


def differences(base: Run, run: Run) -> list[Difference]:
    found = []
    for describe in (_essentials, _circumstances):
        before, after = describe(base), describe(run)
        found += [
            Difference(what, before.get(what), after.get(what), describe is _essentials)
            for what in before | after
            # An import has no settings to differ in.
            if before.get(what) != after.get(what) and (not what.startswith("setting") or base.kind == run.kind)
        ]
    return found


def are_alike(base: Run, run: Run) -> bool:
    return _essentials(base) == _essentials(run)
