"""CSV and xlsx files as people save them, and CSV files that are safe to open in a spreadsheet."""

from lobule.tables.cells import is_missing, is_nameless, parse_numbers, table_text, write_table
from lobule.tables.sheets import column_name, header_key, read_text
from lobule.tables.table import Table, read_table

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
