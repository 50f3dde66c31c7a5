"""The command that compares two runs."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from orch.cli.common import Csv, Json, RunReference, options, require_one_format
from orch.cli.output import notice, print_csv, print_json, print_table, say
from orch.phrases import figure
from orch.sizes import format_size

if TYPE_CHECKING:
    from orch.analysis.comparison import Change, Comparison


def compare(
    base: Annotated[str, typer.Argument(metavar="BASE", help="The run to compare with: an id, a tag, or 'last'.")],
    run: RunReference,
    tolerance: Annotated[str, typer.Option(metavar="P%", help="How much slower is acceptable.")] = "5%",
    as_json: Json = False,
    as_csv: Csv = False,
) -> int:
    """Compare two runs size by size. Exits with 1 if RUN failed, or is slower beyond the tolerance and beyond noise.

    \b
    Example:
      orch rerun baseline && orch compare baseline last --tolerance 3%
    """
    from orch.analysis import comparison

    require_one_format(as_json, as_csv)
    found = comparison.compare(base, run, tolerance=tolerance, db=options.db)
    for text in found.notices:
        notice(f"notice: {text}")
    if as_json:
        print_json(found)
    elif as_csv:
        print_csv(found.sizes[0].__struct_fields__, map(msgspec.structs.astuple, found.sizes))
    else:
        _print_comparison(found)
    return int(found.slower or found.state != "succeeded")


def _interval(change: "Change") -> str:
    return f"{change.low:+.1%} to {change.high:+.1%}"


def _print_comparison(found: "Comparison") -> None:
    print_table(
        ["size", "type", "place", f"run {found.base} (us)", f"run {found.run} (us)", "change", "99% interval", ""],
        (
            [
                *(format_size(each.size_bytes), each.dtype, "in" if each.inplace else "out"),
                *(figure(each.base_time_us), figure(each.time_us), f"{each.change:+.1%}", _interval(each)),
                "" if each.verdict == "same" else each.verdict,
            ]
            for each in found.sizes
        ),
        align=">>>>>>>",
    )
    say()
    if found.differences:
        rows = ([each.what, each.base, each.run] for each in found.differences)
        print_table(["differs", f"run {found.base}", f"run {found.run}"], rows)
    else:
        say("Plan, versions, settings and method are the same.")
    say()
    say(f"Over all sizes, time changed by {found.overall.change:+.1%} ({_interval(found.overall)}).")
    say(
        f"Run {found.run} is {'' if found.slower else 'not '}slower than run {found.base}, beyond noise and the "
        f"tolerance of {100 * found.tolerance:g}%."
    )
