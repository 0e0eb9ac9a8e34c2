import csv
import io
import json


ROWS = [
    {"prompt": "Where is the café?", "completion": "None"},
    {"prompt": "Bond's number, please", "completion": "007"},
    {"prompt": "When?", "completion": "2024-01-02"},
]

JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()
