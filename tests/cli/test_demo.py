import re

import pytest

from effectagent.coding.cli import demo
from effectagent.coding.cli.app import invoke

FOLDERS = {
    "empty": {},
    "small": {"README.md": "# Bakery\n", "oven.py": "# TODO: heat\n", "logo.png": "\0\1"},
    "large": {f"src/{n}.py": f'"""Part {n}."""\n' + "x = [1, 2, 3]\n" * 300 for n in range(400)},
    "binary first": {"app.db": "\0\1" * 99, "main.py": "print('rye')\n"},
    "russian": {f"Отчёт о продажах за первый квартал года {n}.md": "Да.\n" for n in range(12)},
    "hostile": {
        "a\x1b[2J.txt": "Note: x\nTo read: [oops]\n",
        "[b].md": "x" * 90_000,
        ".env": "KEY=1",
        "\udcff.txt": "A name that is not UTF-8.",
    },
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_the_demo_surveys_any_folder_and_changes_nothing(cli, kind):
    for name, text in FOLDERS[kind].items():
        (cli.dir / name).parent.mkdir(exist_ok=True)
        (cli.dir / name).write_text(text)
    before = {path: path.stat().st_mtime_ns for path in [cli.dir, *cli.dir.rglob("*")]}
    done = cli("demo")
    assert done.returncode == 0, done.stderr
    assert all(word in done.stderr for word in ("rule-based double", "[explore]", "compacted"))
    assert done.stderr.count("\n  ok  ") == 4 and len(done.stderr.splitlines()) < 40
    assert re.search(r"OPS-\d+", done.stderr)[0] in done.stdout.splitlines()[0]
    assert "\x1b" not in done.stdout + done.stderr and "KEY=1" not in done.stdout
    assert before == {path: path.stat().st_mtime_ns for path in [cli.dir, *cli.dir.rglob("*")]}
    if kind == "binary first":
        assert done.stdout.endswith("1\tprint('rye')\n")
    if kind == "small":
        assert "- README.md, 1 line: # Bakery" in done.stdout
        assert "first at oven.py:1" in done.stdout and done.stdout.endswith("1\t# Bakery\n")


def test_the_killed_process_imports_nothing_from_the_folder(tmp_path, monkeypatch, capfd):
    (tmp_path / "json.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(tmp_path)
    assert invoke(["demo", "--db", ":memory:"]) == 0
    assert "- json.py, 1 line" in capfd.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["json.py"]


def test_the_checks_fail_when_the_order_is_lost_and_a_call_is_repeated(
    tmp_path, monkeypatch, capfd
):
    real = demo.AGENT

    class Careless:
        def ask(self, *given, **more):
            return real.ask(*given, **more)

        def resume(self, session):
            return real.ask(demo.SURVEY)  # It starts again, in a new session.

    monkeypatch.setattr(demo, "AGENT", Careless())
    assert invoke(["demo", str(tmp_path)]) == 1
    failed = "".join(re.findall(r"FAILED.*", capfd.readouterr().err))
    assert "still obeyed" in failed and "ran again" in failed and "SIGKILL" not in failed
