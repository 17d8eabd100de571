"""The run's input and its experiment."""

from sqlalchemy import JSON, Float, Integer, LargeBinary, Text

from stepscope_storage.migrations.first_format import create_table

revision = "run_file_4"
down_revision = "run_file_3"


def upgrade() -> None:
    create_table("input_requests", {"entry": Integer, "arrival_s": Float, "spec": Text})
    create_table("input_images", {"image": Integer, "data": LargeBinary})
    plan = {"config": JSON, "varied": JSON, "repeats": Integer}
    create_table("experiment", {"id": Text, "name": Text, **plan, "created_at": Float})
