"""CSV and xlsx files as people save them, and CSV files that are safe to open in a spreadsheet."""

from lobule.tables.blanks import is_missing, is_nameless
from lobule.tables.delimited import read_text
from lobule.tables.header import column_name, header_key
from lobule.tables.numbers import parse_numbers
from lobule.tables.table import Table, read_table
from lobule.tables.writing import table_text, write_table

__all__ = [
    "Table",
    "column_name",
    "header_key",
    "is_missing",
    "is_nameless",
    "parse_numbers",
    "read_table",
    "read_text",
    "table_text",
    "write_table",
]
