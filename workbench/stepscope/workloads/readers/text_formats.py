"""Tell by its name and its first lines which container a text file is."""

import mimetypes
import re
from typing import TextIO

from stepscope.errors import InputError
from stepscope.workloads.readers import delimited, documents, text
from stepscope.workloads.readers.records import Container

HEAD_CHARACTERS = 2**16
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
YAML_SUFFIXES = (".yaml", ".yml")
MARKDOWN_SUFFIXES = (".md", ".markdown")
# Python's own list, which is the same on every machine.
KINDS = mimetypes.MimeTypes().types_map[True] | {".toml": "TOML", ".parquet": "Parquet"}

_DECLARED_MARKUP = re.compile(r"\s*<(!doctype|\?xml|html\b)", re.IGNORECASE)
# <s> and <|…|> are special tokens, with which a raw prompt may begin.
_TAG = re.compile(r"<(?!s>)(!--|[a-z][\w:.-]*[\s/>])", re.IGNORECASE)
_JSON_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_JSON_TEXTS = re.compile(r'\s*\[\s*"(\\.|[^"\\\n])*"\s*(,\s*"|\]\s*$)')
_JSON_LINE = re.compile(r'\{\s*".*\},?')
_YAML_OPENING = re.compile(
    r"\s*(#.*\n\s*|---\s+)*+"
    r"(- (prompt|messages|question|instruction|text):\s|- \w+: .*\n +\w+:\s|prompts:\s+- )"
)
_FENCE_OR_RULE = re.compile(r"```\w*|(\|[ :]*-+[ :]*)+\|")
_MARKDOWN = re.compile(r"^(#+ |```|[-*>] |\d+\. |[|<])|\S[ \r]*\n\s*\n *\S", re.MULTILINE)


def is_spread_json(head: str) -> bool:
    """An array or indented objects, in which a line is not a record."""
    return re.match(r"\s*(\[|\{[ \t]*[\r\n])", head) is not None


def read_text(file: TextIO, head: str, suffix: str, prompt_column: str | None) -> Container:
    if "\0" in head:
        raise InputError("It holds NUL bytes. If it is text, save it again as UTF-8.")
    if not head.strip():
        raise InputError("It is empty. Write a prompt on each line.")
    if _DECLARED_MARKUP.match(head):
        raise InputError("It is HTML or XML, perhaps a web page that was saved in a file's place.")
    if suffix in YAML_SUFFIXES or _YAML_OPENING.match(head):
        return documents.read_yaml(file)
    if suffix in JSON_SUFFIXES or _JSON_OBJECTS.match(head) or _JSON_TEXTS.match(head):
        if is_spread_json(head):
            return documents.read_json(file, is_array=head.lstrip().startswith("["))
        return documents.read_json_lines(file)
    table = delimited.find_table(head, prompt_column)
    if suffix in TABLE_SUFFIXES or prompt_column or table.stands_out():
        return delimited.read_table(file, head, table)
    if suffix in MARKDOWN_SUFFIXES and _MARKDOWN.search(head):
        return text.read_markdown(file)
    _refuse_all_but_plain_text([line.strip() for line in head.splitlines() if line.strip()], suffix)
    return text.read_lines(file)


def _refuse_all_but_plain_text(lines: list[str], suffix: str) -> None:
    if _TAG.match(lines[0]) and (lines[0].endswith(">") or lines[-1].endswith(">")):
        raise InputError("It is HTML or XML. If its tags belong to prompts, put those in a CSV.")
    if 2 * sum(1 for line in lines if _JSON_LINE.fullmatch(line)) >= len(lines):
        raise InputError("It is JSON Lines, with other lines around. Remove those.")
    if any(map(_FENCE_OR_RULE.fullmatch, lines)):
        raise InputError(
            "It has a Markdown fence or table, so it can be read two ways. For one prompt, name "
            "it .md. For a request on each line, remove the markup."
        )
    kind = KINDS.get(suffix, "text/plain")
    if kind != "text/plain" and suffix not in MARKDOWN_SUFFIXES:
        raise InputError(f"By its name it is {kind}. For a prompt on each line, name it .txt.")
