import base64
import os
import re
import tracemalloc

import pytest

from effectagent.coding.tools import files
from effectagent.coding.tools.bash import bash
from effectagent.coding.tools.files import edit, read, write
from effectagent.coding.tools.search import glob, grep
from effectagent.core.session.tokens import estimate, schema_text
from tests.system.harness import call, fill

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


def test_the_schemas_leave_room_in_a_small_window():
    specs = [tool.spec for tool in (read, write, edit, glob, grep, bash)]
    assert estimate(schema_text(specs)) < 950
    assert [(s.concurrent, s.repeatable) for s in specs if s.concurrent or s.repeatable] == [
        (True, True)
    ] * 3


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    fill(tmp_path, {"a": f"café{end}{end}日本 ok{end}".encode(encoding)})
    assert call(read, tmp_path, path="a").text == "1\tcafé\n2\t\n3\t日本 ok"
    assert call(grep, tmp_path, pattern="^café$|本").text == "a:1:café\na:3:日本 ok"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "café"),
        ("cp1252", "“Größe” – 5 € für die Tür"),
        ("cp1251", "Привет, это обычный текстовый файл на русском языке."),
        ("gbk", "这是一个普通的中文文本文件，我们用它来测试读取的功能。"),
        ("shift_jis", "これは日本語で書かれた普通のテキストファイルです。"),
        ("euc_kr", "이것은 한국어로 작성된 일반적인 텍스트 파일입니다."),
    ],
)
def test_older_encodings_are_guessed_and_say_so(tmp_path, encoding, text):
    fill(tmp_path, {"a": text.encode(encoding)})
    first, note = call(read, tmp_path, path="a").text.split("\n")
    assert first == f"1\t{text}"
    assert "guess" in note
    hit, note = call(grep, tmp_path, pattern=text[-4:]).text.split("\n")
    assert hit == f"a:1:{text}" and "guess" in note


@pytest.mark.parametrize("lines", [1, 40])
@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1252", "Die Größe der Datei ist für den Empfänger zu groß."),
        ("cp1252", "Crème brûlée;4,50 €;à emporter"),
        ("cp1252", "It’s done – really, and “quoted” too."),
        ("cp1251", "# Здесь лежат настройки нашей программы"),
        ("cp1253", "Το αρχείο δεν βρέθηκε στον φάκελο που δώσατε, δοκιμάστε ξανά."),
        ("cp1256", "لم يتم العثور على الملف في المجلد المطلوب، حاول مرة أخرى."),
        ("cp932", "// 設定ファイルを読み込みます。"),
        ("cp949", "파일을 찾을 수 없습니다. 다시 시도하십시오."),
    ],
)
def test_ordinary_text_reads_rightly_in_a_code_page_and_in_unicode(tmp_path, encoding, line, lines):
    for saved in (encoding, "utf-8", "utf-16"):
        fill(tmp_path, {"a": (f"{line}\r\n" * lines).encode(saved)})
        assert call(read, tmp_path, path="a", limit=1).text.split("\n")[0] == f"1\t{line}"


@pytest.mark.parametrize("text", ["*", "{}", "```", "é", "🎉🎉", "\x1b[31mred\x1b[0m", "a — b"])
def test_a_tiny_file_is_not_taken_for_another_encoding(tmp_path, text):
    fill(tmp_path, {"a": f"{text}\n"})
    assert call(read, tmp_path, path="a").text == f"1\t{text}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp932"])
@pytest.mark.parametrize("shift", range(3))
def test_a_character_may_lie_across_two_pieces(tmp_path, monkeypatch, encoding, shift):
    monkeypatch.setattr(files, "CHUNK", 1024)
    lines = ["x" * shift, *["これは日本語で書かれた普通の文です。"] * 90]
    fill(tmp_path, {"a": "\n".join(lines).encode(encoding)})
    found = call(read, tmp_path, path="a").text.split("\n")[: len(lines)]
    assert [line.partition("\t")[2] for line in found] == lines


def test_an_encoding_that_shows_only_late_in_the_file(tmp_path):
    fill(tmp_path, {"a": b"plain text\n" * 200_000 + b"caf\xe9\n"})
    assert call(read, tmp_path, path="a", offset=200_001).text.startswith("200001\tcafé\n")


def test_offset_and_limit(tmp_path):
    fill(tmp_path, {"a": "a\nb\nc\n", "empty": ""})
    assert call(read, tmp_path, path="a", offset=2, limit=1).text == (
        "2\tb\n[More follows. Continue with offset=3.]"
    )
    assert call(read, tmp_path, path="a", offset=0, limit=3).text == "1\ta\n2\tb\n3\tc"
    assert "last line is 3" in call(read, tmp_path, path="a", offset=4).text
    assert call(read, tmp_path, path="a", offset=-1).is_error
    assert call(read, tmp_path, path="empty").text == "[The file is empty.]"


@pytest.mark.parametrize("chunk", [5, 16, 1000])
def test_following_the_notes_gives_every_character_once(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(files, "CHUNK", chunk)
    monkeypatch.setattr(files, "MAX_TEXT", 30)
    lines = ["a", "", "".join(map(str, range(80))), "b" * 28, "c" * 27, "", "d" * 29, "end"]
    fill(tmp_path, {"a": "\r\n".join(lines)})
    seen, where = {}, {}
    while where is not None:
        text, _, note = call(read, tmp_path, path="a", **where).text.partition("\n[More")
        where = {k: int(v) for k, v in re.findall(r"(\w+)=(\d+)", note)} or None
        for number, _, piece in (line.partition("\t") for line in text.split("\n")):
            seen[number] = seen.get(number, "") + piece
    assert list(seen.values()) == lines


def test_a_huge_file_takes_little_memory(tmp_path):
    with open(tmp_path / "a", "w") as file:
        file.writelines(["x" * 1_000_000] * 100 + ["\nneedle\n"])
    call(grep, tmp_path, pattern="x", glob="none")  # Imports are not what is measured.
    tracemalloc.start()
    try:
        assert call(read, tmp_path, path="a", offset=2).text == "2\tneedle"
        assert call(read, tmp_path, path="a").text.endswith("offset=1, column=999999.]")
        assert call(grep, tmp_path, pattern="needle").text == "a:2:needle"
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


def test_an_image_is_known_by_its_content(tmp_path):
    fill(
        tmp_path, {"shot.jpg": PNG, "big.png": PNG + bytes(4_000_000), "text.png": "GIF89a is old"}
    )
    [image] = call(read, tmp_path, path="shot.jpg").images
    assert (image.media_type, base64.b64decode(image.data)) == ("image/png", PNG)
    assert "smaller" in call(read, tmp_path, path="big.png").text
    assert call(read, tmp_path, path="text.png").text == "1\tGIF89a is old"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("nothing", "does not exist"),
        ("zeros/below", "does not exist"),
        ("zeros", "binary"),
        ("numbers", "binary"),
        ("paper", "binary"),
        ("pipe", "pipe"),
        ("/dev/zero", "device"),
        ("loop", "symbolic links"),
        ("a\0b", "null"),
        ("x" * 5000, "too long"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_cannot_be_read_says_why(tmp_path, path, cause):
    fill(tmp_path, {"zeros": bytes(99), "numbers": b"\1\0\2\0\3\0", "paper": "%PDF-1.4\n"})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    output = call(read, tmp_path, path=path)
    assert output.is_error
    assert cause in output.text


def test_a_folder_is_listed(tmp_path):
    fill(tmp_path, {"b": "", "a/x": "", ".env": ""})
    assert call(read, tmp_path, path=".").text == "a/\nb"
    assert call(read, tmp_path, path="", limit=1).text.endswith("offset=2.]")
