import json

import openpyxl


ROWS = [{"prompt": "Tree?", "completion": "Oak."}, {"prompt": "Code?", "completion": "007"}]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def save_sheet(path, rows, formats=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for number, code in enumerate(formats, 2):
        book.active.cell(number, 2).number_format = code
    book.save(path)
    return path
