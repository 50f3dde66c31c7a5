"""Writing users' files."""

import os
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from orch.errors import UsageError


def write_file(path: str | os.PathLike[str], content: bytes | Iterable[bytes]) -> None:
    """Replaces the file whole or not at all, since it may be the one that was read."""
    target, pieces = Path(path), [content] if isinstance(content, bytes) else content
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout
            _write(target, pieces)
            return
        target = target.resolve()
        with TemporaryDirectory(dir=target.parent) as folder:
            _write(partial := Path(folder, "partial"), pieces)
            partial.replace(target)
    except OSError as error:
        raise UsageError(f"{path}: cannot write the file: {error.strerror}. Choose another place.") from None


def _write(path: Path, pieces: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
