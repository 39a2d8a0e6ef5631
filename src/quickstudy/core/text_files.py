"""From the bytes of a user's file to its text."""

from pathlib import Path

from quickstudy.core.errors import InputError

_LARGEST_BYTES = 16 << 20
_UTF_8_MARK = b"\xef\xbb\xbf"
# A lone "°" or "é" is too little to choose among all code pages by.
_ENCODINGS = ["ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]

SPREADSHEET = "is a spreadsheet. Save its sheet as CSV."
_OTHER_THINGS = {
    (b"version https://git-lfs",): "is a Git LFS pointer, and not the data. Run: git lfs pull",
    (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it first.",
    (b"\xd0\xcf\x11\xe0",): SPREADSHEET,
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "is a web page. Download the raw file.",
}


def decoded(content: bytes) -> str:
    """In any of the encodings that editors and spreadsheets save. Binary content keeps its NULs."""
    import chardet  # only now, as every worker imports the core

    content = content.removeprefix(_UTF_8_MARK)
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    return content.decode(found["encoding"] or "utf-8", "replace")


def refuse_other_things(name: object, start: bytes) -> None:
    """What people give in place of a file of data, known by its first bytes."""
    for marks, verdict in _OTHER_THINGS.items():
        if start.removeprefix(_UTF_8_MARK).lstrip().startswith(marks):
            raise InputError(f"{name} {verdict}")


def read_text(path: Path, kind: str = "a settings file") -> str:
    """A small file, with plain line ends."""
    try:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        if path.stat().st_size > _LARGEST_BYTES:
            raise InputError(
                f"{path} is over {_LARGEST_BYTES >> 20} MiB, the limit for {kind}. Give a smaller "
                "file."
            )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    refuse_other_things(path, content)
    if content.startswith(b"PK\x03\x04"):
        raise InputError(
            f"{path} is a spreadsheet workbook or another zip archive, and {kind} is plain text. "
            "Save the sheet as CSV, or unpack the archive."
        )
    if "\0" in (text := decoded(content)):
        raise InputError(f"{path} is damaged or binary, and {kind} is plain text. Save it as such.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
