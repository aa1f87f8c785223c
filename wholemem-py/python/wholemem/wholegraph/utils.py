"""The names of part files."""

import os


def get_part_file_name(prefix: str, part_id: int, part_count: int) -> str:
    """The file of rank `part_id` among `part_count`."""
    return f"{os.fspath(prefix)}_part_{part_id}_of_{part_count}"


def get_part_file_list(prefix: str, part_count: int) -> list[str]:
    """The files of all ranks, in order."""
    return [get_part_file_name(prefix, part, part_count) for part in range(part_count)]
