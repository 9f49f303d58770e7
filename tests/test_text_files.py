import pytest

from counterpoint import InputError
from counterpoint.text_files import CHUNK_BYTES, open_text


def read(tmp_path, data, *arguments):
    (tmp_path / "a.txt").write_bytes(data)
    with open_text(tmp_path / "a.txt", *arguments) as file:
        return file.read()


@pytest.mark.parametrize("named", ["utf-8", "cp1252", "utf-16", "shift_jis"])
@pytest.mark.parametrize("saved", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_settles_the_encoding(tmp_path, named, saved):
    assert read(tmp_path, "\ufeffJosé\r\n한\r".encode(saved), named) == "José\n한\n"


def test_without_a_mark_the_named_encoding_holds(tmp_path):
    assert read(tmp_path, "José €".encode("cp1252"), "cp1252") == "José €"
    assert read(tmp_path, b"") == ""


def test_characters_and_line_ends_may_straddle_chunks(tmp_path):
    start = "a" * (CHUNK_BYTES - 1)
    assert read(tmp_path, f"{start}é{start[1:]}\r\nb".encode()) == f"{start}é{start[1:]}\nb"


@pytest.mark.parametrize(
    ("data", "arguments", "cause"),
    [
        ("José".encode("cp1252"), [], "is not utf-8 text.*--encoding"),
        ("Jose".encode("utf-16-le"), ["utf-8", "--corpus-encoding"], "--corpus-encoding"),
        (b"\xff", ["utf-8", None], r"in UTF-8\.$"),
        (b"a", ["klingon"], "Unknown --encoding"),
        (b"a", ["hex"], "Unknown --encoding"),
    ],
)
def test_what_is_not_text_says_how_to_mend_it(tmp_path, data, arguments, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data, *arguments)
