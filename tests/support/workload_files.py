"""Workload files written by each format's own library, and what is read from them."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import yaml


def lines(*objects):
    return "".join(json.dumps(fields) + "\n" for fields in objects)


def batch(url="/v1/chat/completions", **body):
    return {"custom_id": "a", "method": "POST", "url": url, "body": {"model": "m", **body}}


def specs(source):
    return [entry.spec.model_dump(mode="json", exclude_defaults=True) for entry in source.entries]


def traced(source):
    return [(time, spec.prompt_length, spec.output_length) for _, spec, time in source.entries]


def rows_of(records):
    def cell(value):
        return json.dumps(value) if isinstance(value, list | dict) else value

    return [list(records[0]), *(list(map(cell, record.values())) for record in records)]


def delimited(records, delimiter=","):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(rows_of(records))
    return text.getvalue()


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


WRITERS = {
    "a.jsonl": lambda records: lines(*records),
    "a.jsonl.gz": lambda records: gzip.compress(lines(*records).encode(), mtime=0),
    "a.json": lambda records: json.dumps(records, indent=1),
    "wrapped.json": lambda records: json.dumps({"data": records}),
    "a.yaml": yaml.safe_dump,
    "a.csv": delimited,
    "a.csv.gz": lambda records: gzip.compress(delimited(records).encode("utf-16"), mtime=0),
    "a.tsv": lambda records: delimited(records, "\t"),
    "a.parquet": parquet,
    "a.xlsx": lambda records: workbook(Sheet=rows_of(records)),
}
