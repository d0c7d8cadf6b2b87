"""Reading and writing tables as people save them."""

from crc_compiler.data.tables.extraction import matching_data, training_data
from crc_compiler.data.tables.folders import folder_data, is_folder
from crc_compiler.data.tables.formats import load_table
from crc_compiler.data.tables.frames import read_table
from crc_compiler.data.tables.layout import Layout, Roles, checked_layout, layout_for
from crc_compiler.data.tables.parameter_files import read_parameter
from crc_compiler.data.tables.table import ReadOptions, Table
from crc_compiler.data.tables.writing import spell_labels, write_csv

__all__ = [
    "Layout", "ReadOptions", "Roles", "Table", "checked_layout", "folder_data", "is_folder",
    "layout_for", "load_table", "matching_data", "read_parameter", "read_table", "spell_labels",
    "training_data", "write_csv",
]  # fmt: skip
