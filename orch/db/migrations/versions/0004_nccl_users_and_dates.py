"""What NCCL chose in a result or a trial, and by itself."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table in ("results", "trials"):
        op.add_column(table, sa.Column("algorithm", sa.String(32)))
        op.add_column(table, sa.Column("protocol", sa.String(32)))
        op.add_column(table, sa.Column("channels", sa.Integer))
    op.create_table(
        "nccl_defaults",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("setting", sa.Text, nullable=False),
        sa.Column("defaults", sa.JSON, nullable=False),
    )
