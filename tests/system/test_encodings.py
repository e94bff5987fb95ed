"""Small files, which give a guess the least to go on, read as they were saved."""

import random
from itertools import product

import pytest

from effectagent.backends.local.decoding import decode
from effectagent.coding.tools.replace import replace

FRAMES = ["{}", "{}\n", '# {}\ndeny = ["bash:rm *"]\n', '{{"note": "{}"}}', "x = 1\r\n# {}\r\n"]
SYMBOLS = [
    range(0xA0, 0x2C00),
    range(0x2500, 0x27C0),
    range(0x3040, 0xA000),
    range(0x1F300, 0x1F650),
]
LINES = {
    "cp1252": [
        "Die Größe der Datei ist für den Empfänger zu groß.",
        "Le fichier est déjà dans le dossier, à côté des autres.",
        "El año próximo añadiremos más información aquí.",
        "It’s done – really, and “quoted” too.",
    ],
    "cp1251": [
        "Здесь лежат настройки нашей программы.",
        "Не удалось открыть файл, попробуйте ещё раз.",
        "Привет, мир! Это обычный текст.",
    ],
    "cp932": [
        "設定ファイルを読み込みます。",
        "これは日本語で書かれたテキストです。",
    ],
    "cp1250": [
        "Zażółć gęślą jaźń, proszę sprawdzić ustawienia.",
        "Příliš žluťoučký kůň úpěl ďábelské ódy.",
    ],
    "cp1254": ["Dosya bulunamadı, lütfen yeniden deneyin. Şifre yanlış."],
}
SAVED = [(page, line) for page, lines in LINES.items() for line in lines]


def test_valid_utf_8_is_read_as_utf_8_however_odd_it_looks():
    chance = random.Random(0)
    for frame, block, count, _ in product(FRAMES, SYMBOLS, (1, 2, 8), range(10)):
        text = frame.format("".join(map(chr, chance.choices(block, k=count))))
        found = decode(text.encode())
        assert (found.text, found.encoding) == (text, "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_settles_it(encoding):
    for frame, text in product(FRAMES, ["🚫", "╔═╗║╚╝", "©", "a"]):
        assert decode(frame.format(text).encode(encoding)).text == frame.format(text)


@pytest.mark.parametrize(("page", "line"), SAVED)
def test_one_line_reads_rightly_in_its_code_page_and_in_utf_16(page, line):
    in_code = "def total(items):\n    return sum(items)\n" * 1000 + "# {}\n"
    for frame, encoding in product([*FRAMES[1:], in_code], (page, "utf-16")):
        assert decode(frame.format(line).encode(encoding)).text == frame.format(line), encoding


@pytest.mark.parametrize(("page", "line"), [*SAVED, ("utf-8", "🚫"), ("utf-8", "→ ✓")])
def test_an_edit_keeps_every_other_byte(page, line):
    for encoding in (page, "utf-8", "utf-8-sig", "utf-16"):
        before, after = (f"x = {n}\r\n# {line}\n".encode(encoding) for n in (1, 2))
        assert replace(before, "x = 1", "x = 2", False, False) == (after, 1)


@pytest.mark.parametrize("text", ["Il a été créé à côté, déjà vidé.", "Hélène;Orléans;élève\n"])
def test_a_line_full_of_accents_is_text(text):
    assert decode(text.encode("cp1252")).text == text


def test_random_bytes_are_not_text():
    chance = random.Random(0)
    assert [decode(chance.randbytes(500)) for _ in range(20)] == [None] * 20
    assert decode(b"\0\1" * 100) is None


def test_an_edit_keeps_every_other_byte_even_after_a_wrong_guess():
    before = "x = 1\n# João;São Paulo\n".encode("cp1252")
    assert replace(before, "x = 1", "x = 2", False, False) == (before.replace(b"1", b"2"), 1)
