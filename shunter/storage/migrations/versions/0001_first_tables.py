"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    op.create_table(
        "chunks",
        sa.Column("id", ID, nullable=False),
        sa.Column("task", sa.BigInteger(), nullable=False),
        sa.Column("call", sa.BigInteger(), nullable=False),
        sa.Column("start", sa.Integer(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("reply", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="chunks_pk"),
        sqlite_autoincrement=True,
    )
    op.create_index("chunks_by_task", "chunks", ["task", "id"])
    op.create_table(
        "classifications",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("answer", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="classifications_pk"),
    )
    op.create_table(
        "controls",
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer()),
        sa.Column("wanted", sa.Integer()),
        sa.Column("wanted_until", sa.Double()),
        sa.Column("mode", sa.Text()),
        sa.Column("mode_since", sa.Double()),
        sa.Column("refusal", sa.Text()),
        sa.PrimaryKeyConstraint("model", name="controls_pk"),
    )
    op.create_table(
        "counters",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="counters_pk"),
    )
    op.create_table(
        "deliveries",
        sa.Column("id", ID, nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="deliveries_pk"),
        sqlite_autoincrement=True,
    )
    op.create_index("deliveries_due", "deliveries", ["due_at"])
    op.create_table(
        "idempotency",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.Column("target", sa.BigInteger()),
        sa.PrimaryKeyConstraint("kind", "key", name="idempotency_pk"),
    )
    op.create_table(
        "keys",
        sa.Column("id", ID, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("operator", sa.Boolean(), nullable=False),
        sa.Column("budget", sa.BigInteger()),
        sa.Column("pruned", sa.BigInteger(), nullable=False),
        sa.Column("grants", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double()),
        sa.PrimaryKeyConstraint("id", name="keys_pk"),
        sa.UniqueConstraint("digest", name="keys_digest_unique"),
        sa.UniqueConstraint("name", name="keys_name_unique"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "leases",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="leases_pk"),
    )
    op.create_table(
        "parcels",
        sa.Column("id", ID, nullable=False),
        sa.Column("tag", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("rows", sa.Integer(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("file", sa.Text()),
        sa.Column("job", sa.Text()),
        sa.Column("results", sa.Text()),
        sa.Column("sure", sa.Boolean(), nullable=False),
        sa.Column("strangers", sa.Text()),
        sa.Column("sent_at", sa.Double()),
        sa.Column("missed_at", sa.Double()),
        sa.Column("recall_by", sa.Double()),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="parcels_pk"),
        sa.UniqueConstraint("tag", name="parcels_tag_unique"),
        sqlite_autoincrement=True,
    )
    op.create_index("parcels_open", "parcels", ["model", "due_at"], **_where("(stage NOT IN ('done'))"))
    op.create_table(
        "purses",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("ceiling", sa.BigInteger(), nullable=False),
        sa.Column("committed", sa.BigInteger(), nullable=False),
        sa.Column("refused_at", sa.Double()),
        sa.Column("refusal", sa.Text()),
        sa.PrimaryKeyConstraint("key", name="purses_pk"),
    )
    op.create_table(
        "snapshots",
        sa.Column("version", ID, autoincrement=False, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("version", name="snapshots_pk"),
    )
    op.create_table(
        "throttles",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="throttles_pk"),
    )
    op.create_table(
        "workers",
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("slots", sa.Integer(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("process", "queue", name="workers_pk"),
    )
    op.create_table(
        "works",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("entries", sa.Integer(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="works_pk"),
    )
    op.create_table(
        "batches",
        sa.Column("id", ID, nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("owner", ID),
        sa.Column("webhook", sa.Text()),
        sa.Column("told", sa.Text()),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("inputs", sa.Text(), nullable=False),
        sa.Column("layout", sa.Text(), nullable=False),
        sa.Column("total", sa.Integer(), nullable=False),
        sa.Column("loaded", sa.Integer(), nullable=False),
        sa.Column("skipped", sa.Integer(), nullable=False),
        sa.Column("quality", sa.Double()),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("routed", sa.Boolean(), nullable=False),
        sa.Column("models", sa.Text(), nullable=False),
        sa.Column("made", sa.Integer(), nullable=False),
        sa.Column("labelled", sa.Integer(), nullable=False),
        sa.Column("learned", sa.Integer(), nullable=False),
        sa.Column("sample", sa.Integer()),
        sa.Column("submitted", sa.Boolean(), nullable=False),
        sa.Column("attended_until", sa.Double(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("budget", sa.BigInteger()),
        sa.Column("vetted", sa.Boolean(), nullable=False),
        sa.Column("pause", sa.Text()),
        sa.Column("ends_at", sa.Double()),
        sa.Column("ends_as", sa.Text()),
        sa.Column("timed_at", sa.Double()),
        sa.Column("rushed", sa.Boolean()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.ForeignKeyConstraint(["owner"], ["keys.id"], name="batches_owner_fk"),
        sa.PrimaryKeyConstraint("id", name="batches_pk"),
        sa.UniqueConstraint("fingerprint", name="batches_fingerprint_unique"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "pools",
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("throttle", sa.Text(), nullable=False),
        sa.Column("breaker", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["throttle"], ["throttles.key"], name="pools_throttle_fk"),
        sa.PrimaryKeyConstraint("model", name="pools_pk"),
    )
    op.create_table(
        "files",
        sa.Column("id", ID, nullable=False),
        sa.Column("owner", ID),
        sa.Column("filename", sa.Text(), nullable=False),
        sa.Column("purpose", sa.Text(), nullable=False),
        sa.Column("bytes", sa.BigInteger()),
        sa.Column("batch_id", ID),
        sa.Column("part", sa.Text()),
        sa.Column("deleted", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="files_batch_id_fk"),
        sa.ForeignKeyConstraint(["owner"], ["keys.id"], name="files_owner_fk"),
        sa.PrimaryKeyConstraint("id", name="files_pk"),
        sa.UniqueConstraint("batch_id", "part", name="files_batch_id_unique"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "tasks",
        sa.Column("id", ID, nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("owner", ID),
        sa.Column("trace", sa.Text()),
        sa.Column("webhook", sa.Text()),
        sa.Column("told", sa.Boolean()),
        sa.Column("routed_at", sa.Double()),
        sa.Column("parcel_id", sa.BigInteger()),
        sa.Column("batch_id", ID),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("conversation", sa.Text()),
        sa.Column("parent_id", ID),
        sa.Column("root_id", ID),
        sa.Column("errand", sa.Text()),
        sa.Column("round", sa.Integer()),
        sa.Column("approach", sa.Text()),
        sa.Column("explored", sa.Boolean()),
        sa.Column("material", sa.BigInteger()),
        sa.Column("steps", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("due_at", sa.Double()),
        sa.Column("sends", sa.Integer(), nullable=False),
        sa.Column("tier", sa.Integer(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("ends_at", sa.Double()),
        sa.Column("ends_as", sa.Text()),
        sa.Column("crashes", sa.Integer(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("failed_models", sa.Text()),
        sa.Column("options", sa.Text()),
        sa.Column("avoided", sa.Text()),
        sa.Column("model", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("reference", sa.Text()),
        sa.Column("category", sa.Text()),
        sa.Column("work", sa.Text()),
        sa.Column("terms", sa.LargeBinary()),
        sa.Column("tokens", sa.Integer()),
        sa.Column("plan", sa.Text()),
        sa.Column("visits", sa.Text()),
        sa.Column("ending", sa.Text()),
        sa.Column("reply", sa.Text()),
        sa.Column("earlier_reply", sa.Text()),
        sa.Column("error_code", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("score", sa.Double()),
        sa.Column("reference_cost", sa.BigInteger()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.CheckConstraint(
            "(state IN ('pending', 'queued', 'running', 'scheduled')) = (finished_at IS NULL)",
            name="tasks_ended_ones_say_when",
        ),
        sa.CheckConstraint(
            "(state IN ('queued', 'running', 'scheduled')) = (due_at IS NOT NULL)", name="tasks_live_ones_are_due"
        ),
        sa.CheckConstraint("state <> 'succeeded' OR reply IS NOT NULL", name="tasks_success_has_reply"),
        sa.CheckConstraint(
            "state IN ('pending', 'queued', 'running', 'scheduled', 'succeeded', 'failed', 'cancelled', 'expired')",
            name="tasks_known_state",
        ),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="tasks_batch_id_fk"),
        sa.ForeignKeyConstraint(["owner"], ["keys.id"], name="tasks_owner_fk"),
        sa.ForeignKeyConstraint(["parent_id"], ["tasks.id"], name="tasks_parent_id_fk"),
        sa.ForeignKeyConstraint(["root_id"], ["tasks.id"], name="tasks_root_id_fk"),
        sa.PrimaryKeyConstraint("id", name="tasks_pk"),
        sqlite_autoincrement=True,
    )
    op.create_index("tasks_by_key", "tasks", ["key"])
    op.create_index("tasks_by_owner", "tasks", ["owner"], **_where("owner IS NOT NULL"))
    op.create_index("tasks_by_parcel", "tasks", ["parcel_id"], **_where("parcel_id IS NOT NULL"))
    op.create_index("tasks_by_parent", "tasks", ["parent_id"], **_where("parent_id IS NOT NULL"))
    op.create_index("tasks_by_root", "tasks", ["root_id"], **_where("root_id IS NOT NULL"))
    op.create_index(
        "tasks_ending",
        "tasks",
        ["ends_at"],
        **_where("state IN ('pending', 'queued', 'running', 'scheduled') AND ends_at IS NOT NULL"),
    )
    op.create_index("tasks_finished", "tasks", ["batch_id", "finished_at"], **_where("finished_at IS NOT NULL"))
    op.create_index(
        "tasks_held",
        "tasks",
        ["queue", "batch_id", "parcel_id", "since"],
        **_where("state IN ('pending') AND rank = 2147483647"),
    )
    op.create_index("tasks_judged_choices", "tasks", ["id"], **_where("explored IS NOT NULL AND score IS NOT NULL"))
    op.create_index("tasks_live", "tasks", ["due_at"], **_where("state IN ('queued', 'running', 'scheduled')"))
    op.create_index(
        "tasks_one_live_turn",
        "tasks",
        ["conversation"],
        unique=True,
        **_where("state IN ('queued', 'running', 'scheduled') AND conversation IS NOT NULL"),
    )
    op.create_index("tasks_pending", "tasks", ["batch_id", "rank"], **_where("state IN ('pending')"))
    op.create_index(
        "tasks_pending_turns",
        "tasks",
        ["conversation", "id"],
        **_where("state IN ('pending') AND conversation IS NOT NULL"),
    )
    op.create_index("tasks_queued", "tasks", ["queue", "tier", "since", "id"], **_where("state IN ('queued')"))
    op.create_index("tasks_running", "tasks", ["queue"], **_where("state IN ('running')"))
    op.create_index(
        "tasks_untold", "tasks", ["id"], **_where("finished_at IS NOT NULL AND webhook IS NOT NULL AND told IS NULL")
    )
    op.create_table(
        "batch_rows",
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("custom_id", sa.Text(), nullable=False),
        sa.Column("fields", sa.Text(), nullable=False),
        sa.Column("repeat", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="batch_rows_batch_id_fk"),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="batch_rows_task_id_fk"),
        sa.PrimaryKeyConstraint("batch_id", "position", name="batch_rows_pk"),
    )
    op.create_index("batch_rows_by_task", "batch_rows", ["task_id"])
    op.create_table(
        "calls",
        sa.Column("id", ID, nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("child_id", sa.BigInteger()),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("upstream", sa.Text(), nullable=False),
        sa.Column("purpose", sa.Text(), nullable=False),
        sa.Column("ending", sa.Text(), nullable=False),
        sa.Column("reserved", sa.BigInteger(), nullable=False),
        sa.Column("cost", sa.BigInteger(), nullable=False),
        sa.Column("purses", sa.Text()),
        sa.Column("parcel_id", sa.BigInteger()),
        sa.Column("discount", sa.BigInteger()),
        sa.Column("usage", sa.Text()),
        sa.Column("input_tokens", sa.Integer()),
        sa.Column("output_tokens", sa.Integer()),
        sa.Column("adjustments", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("latency_s", sa.Double()),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("settled_at", sa.Double()),
        sa.CheckConstraint("reserved >= 0 AND cost >= 0", name="calls_cost_is_not_negative"),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="calls_task_id_fk"),
        sa.PrimaryKeyConstraint("id", name="calls_pk"),
        sqlite_autoincrement=True,
    )
    op.create_index("calls_by_task", "calls", ["task_id"])
    op.create_index(
        "calls_in_parcels", "calls", ["parcel_id"], **_where("parcel_id IS NOT NULL AND settled_at IS NULL")
    )
    op.create_index("calls_settled", "calls", ["settled_at"], **_where("settled_at IS NOT NULL"))
    op.create_table(
        "decisions",
        sa.Column("id", ID, nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("decision", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("category", sa.Text(), nullable=False),
        sa.Column("confidence", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="decisions_task_id_fk"),
        sa.PrimaryKeyConstraint("id", name="decisions_pk"),
        sqlite_autoincrement=True,
    )
    op.create_index("decisions_by_task", "decisions", ["task_id"])
    op.create_table(
        "file_parts",
        sa.Column("file_id", ID, nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["file_id"], ["files.id"], name="file_parts_file_id_fk"),
        sa.PrimaryKeyConstraint("file_id", "start", name="file_parts_pk"),
    )
    op.create_table(
        "messages",
        sa.Column("id", ID, nullable=False),
        sa.Column("conversation", sa.Text(), nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("from_user", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="messages_task_id_fk"),
        sa.PrimaryKeyConstraint("id", name="messages_pk"),
    )
    op.create_index("messages_by_conversation", "messages", ["conversation", "id"])
    op.create_index("messages_by_task", "messages", ["task_id"])
    op.create_table(
        "origins",
        sa.Column("id", ID, nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="origins_task_id_fk"),
        sa.PrimaryKeyConstraint("id", name="origins_pk"),
    )
    op.create_index("origins_by_key", "origins", ["key"])
    op.create_index("origins_by_task", "origins", ["task_id"])
    op.create_table(
        "outcomes",
        sa.Column("id", ID, nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("category", sa.Text(), nullable=False),
        sa.Column("succeeded", sa.Boolean()),
        sa.Column("latency_s", sa.Double()),
        sa.Column("output_tokens", sa.Integer()),
        sa.Column("score", sa.Double()),
        sa.Column("previous_score", sa.Double()),
        sa.Column("agreed", sa.Double()),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="outcomes_task_id_fk"),
        sa.PrimaryKeyConstraint("id", name="outcomes_pk"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "requests",
        sa.Column("task_id", ID, autoincrement=False, nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("expected", sa.Text()),
        sa.Column("subject", sa.Text()),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="requests_task_id_fk"),
        sa.PrimaryKeyConstraint("task_id", name="requests_pk"),
    )
    op.create_table(
        "steps",
        sa.Column("task_id", ID, nullable=False),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("place", sa.Integer(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("seconds", sa.Double()),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="steps_task_id_fk"),
        sa.PrimaryKeyConstraint("task_id", "step", "place", name="steps_pk"),
    )
    op.create_table(
        "submissions",
        sa.Column("id", ID, nullable=False),
        sa.Column("owner", ID),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("file_id", ID, nullable=False),
        sa.Column("batch_id", ID),
        sa.Column("asked", sa.Text(), nullable=False),
        sa.Column("errors", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name="submissions_batch_id_fk"),
        sa.ForeignKeyConstraint(["file_id"], ["files.id"], name="submissions_file_id_fk"),
        sa.ForeignKeyConstraint(["owner"], ["keys.id"], name="submissions_owner_fk"),
        sa.PrimaryKeyConstraint("id", name="submissions_pk"),
        sa.UniqueConstraint("name", name="submissions_name_unique"),
        sqlite_autoincrement=True,
    )
    op.create_index("submissions_by_file", "submissions", ["file_id"])
    op.create_table(
        "tallies",
        sa.Column("task_id", ID, autoincrement=False, nullable=False),
        sa.Column("basis", sa.Text(), nullable=False),
        sa.Column("plan", sa.Text(), nullable=False),
        sa.Column("top", sa.Text(), nullable=False),
        sa.Column("target", sa.Double()),
        sa.Column("tasks", sa.Double(), nullable=False),
        sa.Column("loss", sa.Double(), nullable=False),
        sa.Column("variance", sa.Double(), nullable=False),
        sa.Column("seen_variance", sa.Double(), nullable=False),
        sa.Column("shared_error", sa.Double(), nullable=False),
        sa.Column("compared", sa.Double(), nullable=False),
        sa.Column("top_score", sa.Double(), nullable=False),
        sa.Column("top_weight", sa.Double(), nullable=False),
        sa.Column("faulted", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="tallies_task_id_fk"),
        sa.PrimaryKeyConstraint("task_id", name="tallies_pk"),
    )
    op.create_table(
        "traces",
        sa.Column("id", ID, nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("trace", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="traces_task_id_fk"),
        sa.PrimaryKeyConstraint("id", name="traces_pk"),
        sqlite_autoincrement=True,
    )
