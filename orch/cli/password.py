"""Keeps a database password out of the process list."""

import os
import re
import sys

_HOLDS_PASSWORD = re.compile(r"://.*(:.*@|password=)", re.DOTALL)


def hide_password() -> None:
    """If --db has one, starts this command again with the URL in ORCH_DB_URL, which only its owner can read."""
    kept, urls = [], []
    arguments = iter(sys.argv[1:])
    for argument in arguments:
        if argument == "--db" or argument.startswith("--db="):
            urls.append(next(arguments, "") if argument == "--db" else argument.removeprefix("--db="))
        else:
            kept.append(argument)
    if any(map(_HOLDS_PASSWORD.search, urls)):
        launcher = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, launcher + kept, os.environ | {"ORCH_DB_URL": urls[-1]})
