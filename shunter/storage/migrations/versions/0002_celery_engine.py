"""Replace special ranks with named phases, and add the tables and columns of release 0.2.0."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
PHASE_OF_RANK = {-1: "under_way", 2 * 16**7: "set_aside", 2**31 - 1: "held"}


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def _create_for_task(name: str, *columns: sa.Column[Any]) -> None:
    """Create a table that has at most one row for each task."""
    op.create_table(
        name,
        sa.Column("task_id", ID, autoincrement=False, nullable=False),
        *columns,
        sa.PrimaryKeyConstraint("task_id", name=f"{name}_pk"),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name=f"{name}_task_id_fk"),
    )


def upgrade() -> None:
    op.drop_column("chunks", "reply")
    op.drop_index("tasks_pending", "tasks")
    op.drop_index("tasks_held", "tasks")
    op.add_column("tasks", sa.Column("phase", sa.Text(), nullable=False, server_default="fresh"))
    for rank, phase in PHASE_OF_RANK.items():
        op.execute(f"UPDATE tasks SET phase = '{phase}', rank = 0 WHERE rank = {rank}")
    op.execute("ALTER TABLE tasks RENAME COLUMN sends TO refusals")
    op.execute("UPDATE tasks SET refusals = 0 WHERE refusals > 0 AND finished_at IS NULL")
    op.create_index("tasks_pending", "tasks", ["batch_id", "phase", "rank"], **_where("state IN ('pending')"))
    op.create_index(
        "tasks_held",
        "tasks",
        ["queue", "batch_id", "parcel_id", "since"],
        **_where("state IN ('pending') AND phase IN ('held')"),
    )
    op.create_index("tasks_scheduled", "tasks", ["due_at"], **_where("state IN ('scheduled')"))

    op.add_column("workers", sa.Column("most_slots", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("workers", sa.Column("broker_is_away", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("pools", sa.Column("tokens", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("pools", sa.Column("wasted_tokens", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("pools", sa.Column("settings", sa.Text()))
    op.add_column("calls", sa.Column("endpoint", sa.Integer()))
    op.add_column("batches", sa.Column("comparison", sa.Text()))
    op.add_column("batches", sa.Column("student", sa.Boolean()))
    op.add_column("batches", sa.Column("ask_labels", sa.Integer()))
    op.add_column("tasks", sa.Column("in_waves", sa.Boolean()))
    op.add_column("tasks", sa.Column("wave", sa.Text()))
    op.add_column("tasks", sa.Column("side", sa.Text()))
    op.add_column("tasks", sa.Column("correction", sa.Text()))
    op.create_table(
        "batch_waves",
        sa.Column("batch_id", ID, autoincrement=False, nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("data", sa.LargeBinary()),
        sa.Column("issued", sa.Boolean(), nullable=False),
        sa.Column("closed", sa.Boolean(), nullable=False),
        sa.Column("certificate", sa.Text()),
        sa.Column("to_label", sa.Text()),
        sa.Column("waiting_since", sa.Double()),
        sa.Column("wave_s", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("batch_id", name="batch_waves_pk"),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="batch_waves_batch_id_fk"),
    )

    op.add_column("tasks", sa.Column("counted_as", sa.Text()))
    op.add_column("tasks", sa.Column("counted", sa.Boolean()))
    uncounted = "finished_at IS NOT NULL AND batch_id IS NULL AND root_id IS NULL AND counted IS NULL"
    op.create_index("tasks_uncounted", "tasks", ["batch_id", "counted", "finished_at"], **_where(uncounted))
    counts = ("shares", "ended", "succeeded", "named", "cost", "reference_cost", "saving")
    terms = ("tasks", "loss", "variance", "seen_variance", "shared_error", "compared")
    terms_of_scores = ("reference_score", "reference_weight", "faulted")
    op.create_table(
        "traffic",
        sa.Column("grouped_by", sa.Text(), nullable=False),
        sa.Column("hour", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("measure", sa.Text(), nullable=False),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in counts),
        *(sa.Column(name, sa.Double(), nullable=False) for name in (*terms, *terms_of_scores)),
        sa.PrimaryKeyConstraint("grouped_by", "hour", "name", "measure", name="traffic_pk"),
        sqlite_with_rowid=False,
    )

    op.create_table(
        "celery_requests",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.PrimaryKeyConstraint("id", name="celery_requests_pk"),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="celery_requests_task_id_fk"),
    )
    op.create_index("celery_requests_by_task", "celery_requests", ["task_id"])
    op.create_index("celery_requests_due", "celery_requests", ["due_at"], **_where("due_at IS NOT NULL"))

    _create_for_task("risks", sa.Column("risk", sa.Double(), nullable=False))
    _create_for_task(
        "feedback",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("score", sa.Double()),
        sa.Column("replaced", sa.Text()),
        sa.Column("at", sa.Double(), nullable=False),
    )
    # A score without an expected answer can only have come from a person.
    op.execute(
        "INSERT INTO feedback (task_id, kind, score, at) SELECT id, 'score', score, coalesce(finished_at, created_at) "
        "FROM tasks JOIN requests ON task_id = id WHERE score IS NOT NULL AND expected IS NULL"
    )
    op.create_table(
        "reviews",
        sa.Column("batch_id", ID, autoincrement=False, nullable=False),
        sa.Column("wave", sa.Integer(), nullable=False),
        sa.Column("sample", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("batch_id", "wave", name="reviews_pk"),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="reviews_batch_id_fk"),
    )
    op.create_table(
        "receipts",
        sa.Column("batch_id", ID, autoincrement=False, nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("receipt", sa.Text()),
        sa.PrimaryKeyConstraint("batch_id", name="receipts_pk"),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="receipts_batch_id_fk"),
    )
    op.create_table(
        "sessions",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("key_digest", sa.Text(), nullable=False),
        sa.Column("ends_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="sessions_pk"),
    )
    op.create_index("calls_to_explore", "calls", ["task_id"], **_where("purpose IN ('exploration')"))
    op.create_index("calls_to_audit", "calls", ["task_id"], **_where("purpose IN ('audit')"))

    op.add_column("batch_rows", sa.Column("span", sa.Text()))
    op.create_table(
        "embeddings",
        sa.Column("task_id", ID, autoincrement=False, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("share", sa.Double(), nullable=False),
        sa.Column("vector", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("task_id", "position", name="embeddings_pk"),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="embeddings_task_id_fk"),
    )
    op.create_index("embeddings_by_key", "embeddings", ["key"])
    op.create_table(
        "responses",
        sa.Column("task_id", ID, autoincrement=False, nullable=False),
        sa.Column("settings", sa.Text(), nullable=False),
        sa.Column("system", sa.Text()),
        sa.Column("continued", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("task_id", name="responses_pk"),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="responses_task_id_fk"),
    )

    op.add_column("batch_rows", sa.Column("formats", sa.Text()))
    op.create_table(
        "attachments",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="attachments_pk"),
    )
    op.create_table(
        "task_attachments",
        sa.Column("task_id", ID, autoincrement=False, nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("task_id", "digest", name="task_attachments_pk"),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="task_attachments_task_id_fk"),
        sa.ForeignKeyConstraint(["digest"], ["attachments.digest"], name="task_attachments_digest_fk"),
    )
    op.create_index("task_attachments_by_digest", "task_attachments", ["digest"])

    op.add_column("keys", sa.Column("period", sa.Text()))
    op.add_column("keys", sa.Column("models", sa.Text()))
    op.add_column("keys", sa.Column("rpm", sa.Integer()))
    op.add_column("keys", sa.Column("refilled_at", sa.Double()))
