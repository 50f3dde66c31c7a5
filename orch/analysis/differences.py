"""What differs between two runs, other than their results."""

from msgspec import Struct

from orch.phrases import counted
from orch.records import Run
from orch.settings import OPTIONS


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
    facts: dict[str, str | None] = {
        "plan": f"{run.plan} ({run.plan_digest[:8]})",
        "hosts": " ".join(sorted({a.host for a in run.agents})),
    }
    seen: dict[str, set[str]] = {}
    for agent in run.agents:
        for name, value in (agent.software | agent.nccl_settings).items():
            seen.setdefault(name, set()).add(value)
    return facts | {name: ", ".join(sorted(values)) for name, values in seen.items()}


def _settings(run: Run) -> dict[str, str | None]:
    return {
        f"setting {name}": _text(getattr(run.settings, name)) for name, option in OPTIONS.items() if option.compared
    }


def _text(value: object) -> str | None:
    return ", ".join(value) or None if isinstance(value, tuple) else None if value is None else str(value)


def differences(base: Run, run: Run) -> list[Difference]:
    found = []
    # An import has no settings to differ in.
    alike = base.traits is run.traits and not run.traits.is_imported
    for describe in (_essentials, _circumstances, *[_settings] * alike):
        before, after = describe(base), describe(run)
        found += [
            Difference(what, before.get(what), after.get(what), describe is _essentials)
            for what in before | after
            if before.get(what) != after.get(what)
        ]
    return found


def are_alike(base: Run, run: Run) -> bool:
    return _essentials(base) == _essentials(run)
