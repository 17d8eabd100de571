"""A run's prompts and answers, read with little overhead: a search opens thousands of files."""

from pathlib import Path

from stepscope_storage.database import RUN_FILE, Database

_TEXTS = """
    SELECT prompt FROM requests WHERE messages IS NULL
    UNION ALL SELECT json_extract(value, '$.content') FROM requests, json_each(messages)
    UNION ALL SELECT text FROM request_ends
    UNION ALL SELECT (
        SELECT group_concat(text, '')
        FROM (SELECT text FROM tokens WHERE tokens.request = requests.request ORDER BY position)
    ) FROM requests WHERE request NOT IN (SELECT request FROM request_ends)
"""


def read_texts(run_file: Path, *, ended: bool) -> list[str]:
    """With the answers so far of requests that have no end. For an ended run it writes nothing."""
    rows = Database(run_file, RUN_FILE).fetch(_TEXTS, at_rest=ended)
    return [text for (text,) in rows if isinstance(text, str)]
