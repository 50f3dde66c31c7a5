"""Gathers what a report shows, and fills its template."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import cycle

import jinja2

import orch
from orch.analysis.differences import differences, series_of
from orch.analysis.report import charts
from orch.analysis.run_facts import facts_of, gpu_warnings, placement_of, result_table
from orch.analysis.timeline import draw_timeline
from orch.db.database import Database
from orch.db.filters import Filters
from orch.db.history import select_runs
from orch.db.traces import load_trace, traced_sizes
from orch.db.trials import stored_tunings
from orch.errors import UsageError
from orch.phrases import figure, printable, time_unit
from orch.records import Run
from orch.sizes import format_size

MAX_RUNS = 20
_TREND_RUNS = 200


def _picture(content: bytes, kind: str = "svg+xml") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _unit(run: Run) -> str:
    return "CPU µs" if run.backend == "cpu" else "µs"


def _trends(database: Database, runs: Sequence[Run], colours: charts.Colours) -> Iterator[tuple[Run, int, str]]:
    covered: set[int] = set()
    for run in runs:
        if run.id not in covered:
            earlier = select_runs(database, Filters(plan=run.plan_digest, state="succeeded"), _TREND_RUNS)
            history = {each.id: each for each in (*earlier, *runs)}
            like = [
                each
                for each in history.values()
                if each.plan_digest == run.plan_digest and series_of(run) == series_of(each)
            ]
            covered |= {each.id for each in like}
            if len(like) > 1:
                yield run, len(like), _picture(charts.trend(run, like, colours, _unit(run)))


def _timeline(database: Database, run: Run) -> str | None:
    with suppress(UsageError):  # it has no trace
        size = traced_sizes(database, run, None)[-1]
        title = f"Run {run.id}" + (f" at {format_size(size)}" if size else "")
        return _picture(draw_timeline(load_trace(database, run.id, size)[0], title, "png"), "png")
    return None


def render_report(database: Database, runs: Sequence[Run]) -> bytes:
    if len(runs) > MAX_RUNS:
        raise UsageError(f"A report shows at most {MAX_RUNS} runs, and this has {len(runs)}. Give fewer.")
    colours = dict(zip((run.id for run in runs), cycle(charts.COLOURS)))
    timed = [run for run in runs if any((result.time_us or 0) > 0 for result in run.results)]
    # CPU times never share a chart with GPU times.
    by_unit = {unit: [run for run in timed if _unit(run) == unit] for unit in map(_unit, timed)}
    sampled = [run for run in timed if any(result.agent_times_us for result in run.results)]
    tunings = [
        (
            tuning,
            [
                trial
                for dtype in sorted({t.dtype for t in tuning.trials})
                for each in tuning.ranges(dtype)
                for trial in each.winners
            ],
        )
        for contest in dict.fromkeys((run.collective, run.ranks) for run in runs)
        for tuning in stored_tunings(database, *contest)
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: "\N{EN DASH}" if value is None else "\n".join(map(printable, str(value).split("\n"))),
        trim_blocks=True,
    )
    helpers = (facts_of, figure, format_size, gpu_warnings, placement_of, result_table, time_unit)
    page = templates.get_template("report.html").render(
        {helper.__name__: helper for helper in helpers},
        version=orch.__version__,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        runs=runs,
        colours=colours,
        unlike=list(dict.fromkeys(d.what for run in timed[1:] for d in differences(timed[0], run) if d.unlike)),
        speeds=[(unit, _picture(charts.speed(group, colours, unit))) for unit, group in by_unit.items()],
        spread=_picture(charts.spread(sampled, colours)) if sampled else None,
        on_one_agent=[run.id for run in sampled if len(run.agents) == 1],
        trends=list(_trends(database, timed, colours)),
        tunings=[(tuning, best) for tuning, best in tunings if best],
        timelines={run.id: _timeline(database, run) for run in runs},
    )
    return page.encode()
