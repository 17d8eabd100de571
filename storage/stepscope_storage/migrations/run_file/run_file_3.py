"""Slots of recurrent state, images, ranks and experts."""

from sqlalchemy import Float, Integer, LargeBinary, Text

from stepscope_storage.migrations.first_format import create_table

revision = "run_file_3"
down_revision = "run_file_2"


def upgrade() -> None:
    create_table("state_slots", {"step": Integer, "request": Integer, "slot": Integer}, keys=2)
    images = {"image": Integer, "step": Integer, "name": Text, "tokens": Integer}
    create_table("images", images | {"encoder_ms": Float})
    times = {"step": Integer, "rank": Integer, "compute_ms": Float, "communication_ms": Float}
    memory = {"memory_bytes": Integer, "memory_free_bytes": Integer}
    create_table("rank_steps", times | memory, keys=2)
    create_table("expert_tokens", {"experts": Integer, "totals": LargeBinary})
