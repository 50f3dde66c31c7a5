"""The pair logs of two real clusters, of which one has no fault."""

import subprocess

from orch.db.database import Database
from orch.db.filters import Filters
from orch.db.history import select_ids
from orch.db.readings import readings
from tests.support.commands import cli
from tests.support.logs import SAMPLES


def import_clusters(folder, *names):
    """Into a database in the folder, each under its name as a tag."""
    subprocess.run(["tar", "-xf", SAMPLES / "pairs.tar.xz", "-C", folder], check=True)
    for name in names:
        cli("import", "nccl-tests", folder / name, "--tag", name, "--db", folder / "pairs.db")
    return folder / "pairs.db"


def healthy_readings(db):
    return list(readings(database := Database(db), select_ids(database, Filters(tag="healthy"), None)))
