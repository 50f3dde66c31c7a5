"""Keeps a password that was given as an argument out of the process list, and out of error messages.

Every argument is looked at, since a database's URL can be mistyped, or given in the wrong place.
"""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO

_HIDDEN_ARGUMENTS = "ORCH_HIDDEN_ARGUMENTS"
_BEFORE_PASSWORD = re.compile(r":(?!//)(?=.+@)|password\s*=", re.IGNORECASE | re.DOTALL)  # as in USER:PASSWORD@HOST
_MASK = "***"


def _masked(argument: str) -> str:
    """Returns the argument with all of it from the password on left out, since nothing says where a password ends."""
    found = _BEFORE_PASSWORD.search(argument)
    return argument[: found.end()] + _MASK if found else argument


def hidden_arguments() -> list[str]:
    """Returns the command's arguments, once the process list shows no password in them.

    If it does, the command starts again with masked arguments. The true ones travel in a variable, which only the
    process's owner can read, and which no child inherits.
    """
    arguments = sys.argv[1:]
    if handed_over := os.environ.pop(_HIDDEN_ARGUMENTS, None):
        hidden = dict(json.loads(handed_over))
        return [hidden.get(position, argument) for position, argument in enumerate(arguments)]
    if secrets := [(position, each) for position, each in enumerate(arguments) if _masked(each) != each]:
        launcher = sys.orig_argv[: len(sys.orig_argv) - len(arguments)]
        variables = os.environ | {_HIDDEN_ARGUMENTS: json.dumps(secrets)}
        os.execve(sys.executable, [*launcher, *map(_masked, arguments)], variables)
    return arguments


class _MaskingStream:
    def __init__(self, stream: TextIO, masks: dict[str, str]) -> None:
        self._stream, self._masks = stream, masks

    def write(self, text: str) -> int:
        for secret, mask in self._masks.items():
            text = text.replace(secret, mask)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def masking_errors(arguments: Sequence[str]) -> Iterator[None]:
    """Masks the arguments' passwords on stderr, where both Click and orch quote an argument that they cannot use."""
    masks: dict[str, str] = {}
    for found in filter(None, map(_BEFORE_PASSWORD.search, arguments)):
        secret = found.string[found.start() :]
        masks |= dict.fromkeys((secret, repr(secret)[1:-1]), found[0] + _MASK)
    with redirect_stderr(_MaskingStream(sys.stderr, masks) if masks else sys.stderr):
        yield
