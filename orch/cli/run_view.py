"""How a run looks in the terminal."""

from collections.abc import Callable, Iterator

from orch.cli.output import print_table, say
from orch.records import Finding, Result, Run
from orch.sizes import format_size
from orch.words import IMPORTED_NPKIT, counted, describe_placement


def figure(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def peak_busbw(run: Run) -> float | None:
    return max((result.busbw_gbps for result in run.results if result.busbw_gbps is not None), default=None)


def print_run(run: Run, *, details: bool = False, ranks: bool = False) -> None:
    tags = f", tags: {', '.join(run.tags)}" if run.tags else ""
    say(f"Run {run.id} {run.state}: {run.plan} ({run.collective}, plan {run.plan_digest[:8]}{tags})")
    if run.agents:
        models = ", ".join(sorted({agent.gpu.model for agent in run.agents if agent.gpu}))
        say(describe_placement(run.ranks, run.gpus_used, run.nodes) + (f" ({models})" if models else ""))
    if run.results:
        say()
        _print_results(run)
    for skipped in run.skipped:
        say(f"skipped {format_size(skipped.size_bytes)}: {skipped.reason}")
    notes = list(run.notes)
    if run.findings and run.verdict != "error" and not details:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in run.findings))
        notes.append(f"The checker warns of {kinds}. 'orch show {run.id}' has the details.")
    if run.settings.trace and (run.results or run.backend == IMPORTED_NPKIT):
        notes.append(f"Traced: see 'orch explain {run.id}', or 'orch trace {run.id} -o trace.json'.")
    notes += [f"warning: {warning}" for warning in gpu_warnings(run)]
    if notes:
        say()
    for note in notes:
        say(note)
    if details:
        _print_details(run)
    if ranks and run.agents:
        say()
        _print_ranks(run)


def gpu_warnings(run: Run) -> Iterator[str]:
    for gpu in run.telemetry:
        own = sum(bool(agent.gpu and agent.gpu.uuid == gpu.uuid) for agent in run.agents)
        if gpu.throttled_by:
            yield f"{gpu.uuid} was throttled by {' and '.join(gpu.throttled_by)}, so times may be too long."
        if (gpu.most_processes or 0) > own:
            yield f"{gpu.uuid} was also in use by another process, so times may be too long."
        if gpu.ecc_errors:
            yield f"{gpu.uuid} had {counted(gpu.ecc_errors, 'ECC error')} during the run. Have it checked."


def print_findings(findings: list[Finding]) -> None:
    for finding in findings:
        first, *rest = finding.message.split("\n")
        say(f"  {finding.severity}: {finding.kind}: {first}")
        for line in rest:
            say(f"    {line}")


def _print_results(run: Run) -> None:
    columns: dict[str, Callable[[Result], object]] = {
        "size (B)": lambda result: result.size_bytes,
        "size": lambda result: format_size(result.size_bytes),
        "type": lambda result: result.dtype,
        "place": lambda result: "in" if result.inplace else "out",
        "CPU time (us)" if run.backend == "cpu" else "time (us)": lambda result: figure(result.time_us),
        "p99 (us)": lambda result: figure(result.p99_us),
        "algbw (GB/s)": lambda result: figure(result.algbw_gbps),
        "busbw (GB/s)": lambda result: figure(result.busbw_gbps),
        "#wrong": lambda result: result.wrong,
    }
    optional: dict[str, Callable[[Result], object]] = {
        "crossed (B)": lambda result: result.crossing_bytes,
        "NCCL (us)": lambda result: figure(result.nccl_time_us),
        "speed-up": lambda result: result.speedup and f"{result.speedup:.2f}x",
    }
    columns |= {title: cell for title, cell in optional.items() if any(map(cell, run.results))}
    rows = ([cell(result) for cell in columns.values()] for result in run.results)
    print_table(list(columns), rows, align=">" * len(columns))


def _print_details(run: Run) -> None:
    say()
    say(f"Plan file: {run.plan_path}")
    say(f"Started:   {run.created_at.astimezone():%Y-%m-%d %H:%M:%S %Z}")
    if timed := [result for result in run.results if result.samples]:
        last = timed[-1]
        clock = "the host's clock" if run.backend == "cpu" else "CUDA events around graph replays"
        threads = f", {last.threads} threads a block" if last.threads else ""
        say(
            f"Method:    median of the slowest rank, by {clock} "
            f"(at {format_size(last.size_bytes)}: {last.samples} samples of {last.launches_per_sample}{threads})"
        )
    for agent in run.agents[:1]:
        versions = agent.versions | ({"driver": agent.gpu.driver} if agent.gpu else {})
        say("Versions:  " + ", ".join(f"{name} {version}" for name, version in versions.items()))
        if agent.nccl_settings:
            say("NCCL:      " + " ".join(f"{name}={value}" for name, value in agent.nccl_settings.items()))
    for gpu in run.telemetry:
        readings = {
            f"{gpu.lowest_sm_mhz} to {gpu.highest_sm_mhz} MHz": gpu.lowest_sm_mhz,
            f"up to {gpu.peak_watts or 0:.0f} W": gpu.peak_watts,
            f"up to {gpu.peak_celsius} C": gpu.peak_celsius,
        }
        say(f"GPU:       {', '.join([gpu.uuid, *(text for text, value in readings.items() if value)])}")
    say(f"Checker:   {run.verdict or 'skipped'}")
    print_findings(run.findings)
    if run.error and run.verdict != "error":
        for line in f"Error:     {run.error}".split("\n"):
            say(line)


def _print_ranks(run: Run) -> None:
    timed = [result for result in run.results if result.agent_times_us]
    rows = [
        [
            rank,
            agent.host,
            agent.node[:8],
            agent.island,
            agent.gpu and agent.gpu.uuid,
            *(figure(result.agent_times_us[position]) for result in timed),
        ]
        for position, agent in enumerate(run.agents)
        for rank in agent.ranks
    ]
    unit = "CPU us" if run.backend == "cpu" else "us"
    times = [f"{format_size(result.size_bytes)} ({unit})" for result in timed]
    print_table(["rank", "host", "node", "island", "GPU", *times], rows, align="><<><" + ">" * len(times))
