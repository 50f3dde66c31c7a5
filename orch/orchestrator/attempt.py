"""Carries out a run's work, and records how it ended."""

from collections.abc import Callable
from contextlib import suppress

from orch.db.recording import RunWriter
from orch.errors import DatabaseError, FaultError, NodeLeftError, OrchError, SupersededError
from orch.journal_entry import Entry
from orch.orchestrator.journal import Listener, RunJournal

Work = Callable[[RunJournal], None]


def conduct(writer: RunWriter, work: Work, listener: Listener, resume_as: tuple[str, str] | None = None) -> None:
    """With `resume_as`, this process makes any retries. Otherwise they go back to the queue."""
    with suppress(SupersededError):
        while notice := _attempt(RunJournal(writer, listener), work, resume_as):
            listener(notice)
            if not resume_as:
                return


def _attempt(journal: RunJournal, work: Work, resume_as: tuple[str, str] | None) -> Entry | None:
    """Returns a notice if the run is to resume."""
    writer = journal.writer
    try:
        with journal:
            journal.add(Entry(f"Attempt {writer.key.number} of run {writer.run_id} started."))
            work(journal)
    except (FaultError, DatabaseError) as error:
        return writer.lose(journal.unstored(), str(error), not isinstance(error, NodeLeftError), resume_as)
    except OrchError as error:
        writer.finish(journal.unstored(), "failed", str(error))
    except (KeyboardInterrupt, SystemExit):
        with suppress(SupersededError):
            writer.finish(journal.unstored(), "cancelled", "Its command was interrupted.")
        raise
    except Exception as error:  # if the attempt was superseded, this write is refused like any other
        writer.finish(journal.unstored(), "failed", f"orch itself failed: {error!r}")
        raise
    else:
        writer.finish(journal.unstored(), "succeeded")
    return None
