"""Shows a run as it goes: its placement, a progress bar, and then its results."""

from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from orch.cli.common import options
from orch.cli.output import notice, print_json, say
from orch.cli.run_view import print_run
from orch.orchestrator.runner import Watcher
from orch.plans.ir import Plan
from orch.records import Result, Run
from orch.sizes import format_size


class TerminalWatcher(Watcher):
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._printed_a_run = False
        self._bar: Progress | None = None

    def placed(self, plan: Plan, summary: str, sizes: Sequence[int]) -> None:
        super().placed(plan, summary, sizes)
        console = Console(stderr=True)
        if console.is_terminal and not options.quiet:
            columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
            self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
            self._task = self._bar.add_task("starting agents", total=len(sizes))
            self._bar.start()

    def measuring(self, size: int) -> None:
        super().measuring(size)
        if self._bar:
            self._bar.update(self._task, description=f"size {format_size(size)}")

    def measured(self, result: Result) -> None:
        if self._bar:
            self._bar.advance(self._task)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def ended(self, run: Run) -> None:
        self.close()
        if self._as_json:
            print_json(run)
        else:
            if self._printed_a_run:
                say()
            print_run(run)
        self._printed_a_run = True
        if run.error:
            notice(f"error: {run.error}", multiline=True)
