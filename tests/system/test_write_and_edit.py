import errno
import os

import pytest

from effectagent.backends.runtimes.live import run_sync
from effectagent.coding.tools.files import edit, write
from effectagent.kernel import gather
from tests.system.harness import call, calling, fill, local


def test_write_makes_folders_and_keeps_the_content_exact(tmp_path):
    assert call(write, tmp_path, path="a/b/c.txt", content="é\r\nx").text.startswith("Created")
    assert (tmp_path / "a/b/c.txt").read_bytes() == "é\r\nx".encode()
    (tmp_path / "usual").touch()
    assert (tmp_path / "a/b/c.txt").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("path", ["folder", "new/", "file/below", "pipe"])
def test_write_replaces_only_files(tmp_path, path):
    fill(tmp_path, {"folder/a": "", "file": "kept"})
    os.mkfifo(tmp_path / "pipe")
    assert call(write, tmp_path, path=path, content="x").is_error
    assert sorted(os.listdir(tmp_path)) == ["file", "folder", "pipe"]
    assert (tmp_path / "pipe").is_fifo()


CHANGES = [(write, {"content": "new"}), (edit, {"old": "old", "new": "new"})]


@pytest.mark.parametrize(("tool", "change"), CHANGES)
def test_the_mode_and_a_symlink_survive(tmp_path, tool, change):
    fill(tmp_path, {"run": "old"})
    (tmp_path / "run").chmod(0o751)
    (tmp_path / "link").symlink_to("run")
    call(tool, tmp_path, path="link", **change)
    assert (tmp_path / "run").read_text() == "new"
    assert (tmp_path / "run").stat().st_mode & 0o777 == 0o751
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(("tool", "change"), CHANGES)
@pytest.mark.parametrize("new", ["", "longer than before"])
def test_hard_links_survive(tmp_path, tool, change, new):
    os.link(fill(tmp_path, {"a": "old"}) / "a", tmp_path / "b")
    call(tool, tmp_path, path="a", **{k: new if v == "new" else v for k, v in change.items()})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": new, "b": new}


@pytest.mark.parametrize(("tool", "change"), CHANGES)
def test_a_full_disk_leaves_the_file_as_it_was(tmp_path, monkeypatch, tool, change):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill(tmp_path, {"a": "old"})
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in call(tool, tmp_path, path="a", **change).text
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
def test_edit_and_write_keep_the_encoding_and_line_ends(tmp_path, encoding, end):
    fill(tmp_path, {"a": "café\ntwo\nthree".replace("\n", end).encode(encoding)})
    assert not call(edit, tmp_path, path="a", old="café\ntwo", new="thé\n1\n2").is_error
    assert (tmp_path / "a").read_bytes() == "thé\n1\n2\nthree".replace("\n", end).encode(encoding)
    assert not call(write, tmp_path, path="a", content="déjà\nvu\n").is_error
    assert (tmp_path / "a").read_bytes() == f"déjà{end}vu{end}".encode(encoding)


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\nc\r\n", "a\nb\nc", "a\nB\nc", b"a\r\nB\nc\r\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc", "z\na\nb\nc", b"z\r\na\r\nb\nc\r\n"),
        (b"a\r\nb\nc\r\n", "b", "b\nb2", b"a\r\nb\nb2\nc\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb\r\n", "a\r\nb", "c\r\nd", b"c\r\nd\r\n"),
        (b"a.*b", ".*", r"\1\g<0>", rb"a\1\g<0>b"),
        ("\ufeffé x".encode("utf-16-be"), "x", "y", "\ufeffé y".encode("utf-16-be")),
    ],
)
def test_edit_changes_no_other_byte(tmp_path, before, old, new, after):
    fill(tmp_path, {"a": before})
    call(edit, tmp_path, path="a", old=old, new=new)
    assert (tmp_path / "a").read_bytes() == after


@pytest.mark.parametrize(
    ("before", "old", "new", "cause"),
    [
        (b"x\ny\nx", "x", "z", "lines 1 and 3"),
        (b"aaa", "aa", "b", "more than once"),
        (b"a\r\nb a\nb", "a\nb", "c", "more than once"),
        (b"x", "y", "z", "not found"),
        (b"x", "", "z", "empty"),
        (b"x", "x", "x", "same"),
        (b"x\0\0\0\1", "x", "y", "binary"),
        (b"caf\xe9", "caf", "→", "cannot hold"),
        ("xy".encode("utf-16")[:-1], "x", "z", "damaged"),
        # This code page has two codes for one sign, and Python writes the other.
        ("これは設定のファイルです。x".encode("cp932") + b"\x87\x90", "x", "y", "other text"),
    ],
)
def test_a_refused_edit_says_why_and_changes_nothing(tmp_path, before, old, new, cause):
    fill(tmp_path, {"a": before})
    output = call(edit, tmp_path, path="a", old=old, new=new)
    assert output.is_error
    assert cause in output.text
    assert (tmp_path / "a").read_bytes() == before


def test_edit_all(tmp_path):
    fill(tmp_path, {"a": "x x"})
    assert "2 places" in call(edit, tmp_path, path="a", old="x", new="xy", all=True).text
    assert (tmp_path / "a").read_text() == "xy xy"


@pytest.mark.parametrize("end", ["", "\r\n"])
def test_edit_takes_a_long_line_and_a_long_old(tmp_path, end):
    fill(tmp_path, {"a": "ab" * 200_000 + end, "b": "line\n" * 200_000 + end})
    assert "200000" in call(edit, tmp_path, path="a", old="a", new="\n", all=True).text
    assert call(edit, tmp_path, path="b", old="line\n" * 200_000, new="x").text == "Edited b."
    assert "50 MB" in call(edit, tmp_path, path="a", old="b", new="c" * 300, all=True).text


def test_concurrent_edits_of_one_file_lose_nothing(tmp_path):
    fill(tmp_path, {"a": "abcdefgh"})
    edits = [calling(edit, path="a", old=letter, new=letter.upper()) for letter in "abcdefgh"]
    run_sync(gather(edits), local(tmp_path)).unwrap()
    assert (tmp_path / "a").read_text() == "ABCDEFGH"


@pytest.mark.parametrize("comment", ["naïve", "Здесь лежат настройки нашей программы"])
def test_a_guessed_encoding_never_writes_other_letters(tmp_path, comment):
    text = f"# {comment}\nx = 1\n"
    (tmp_path / "f").write_bytes(text.encode(page := "cp1252" if comment == "naïve" else "cp1251"))
    output = call(edit, tmp_path, path="f", old="x = 1", new="x = 'да'")
    assert output.is_error == (page == "cp1252")
    expected = text if output.is_error else text.replace("1", "'да'")
    assert (tmp_path / "f").read_bytes().decode(page) == expected


def test_a_shift_jis_file_takes_marks_and_wide_letters(tmp_path):
    text = "これは設定のファイルです。今日の作業はここで終わりにします。\n"
    (tmp_path / "f").write_bytes(text.encode("cp932"))
    assert not call(edit, tmp_path, path="f", old="今日", new="時々ＯＫ").is_error
    assert "時々" in (tmp_path / "f").read_bytes().decode("cp932")
