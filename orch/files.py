"""Writing users' files."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from orch.errors import UsageError


def write_file(path: str | os.PathLike[str], content: bytes) -> None:
    """Replaces the file whole or not at all, since it may be the one that was read."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout
            target.write_bytes(content)
            return
        target = target.resolve()
        with TemporaryDirectory(dir=target.parent) as folder:
            (partial := Path(folder, "partial")).write_bytes(content)
            partial.replace(target)
    except OSError as error:
        raise UsageError(f"{path}: cannot write the file: {error.strerror}. Choose another place.") from None
