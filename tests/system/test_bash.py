import subprocess
import tracemalloc

import anyio
import pytest

from effectagent.backends.runtimes.live import run
from effectagent.coding.tools.bash import bash
from tests.system.harness import call, calling, local
from tests.timing import limits

STUBBORN = "(trap '' TERM; echo $BASHPID > draft; mv draft pid; exec sleep 600) &"


async def gone(folder):
    """Waits until the process in the file `pid` is dead."""
    command = ["ps", "-o", "stat=", "-p", (folder / "pid").read_text().strip()]
    with anyio.fail_after(60):
        while subprocess.run(command, capture_output=True).stdout.strip()[:1] not in (b"", b"Z"):
            await anyio.sleep(0.02)
    return True


def test_both_streams_come_in_order_with_the_exit_code(tmp_path):
    output = call(bash, tmp_path, command="echo a; echo b >&2; printf 'c\\377'; exit 3")
    assert (output.text, output.is_error) == ("a\nb\nc\ufffd\n[Exit code 3.]", True)
    assert call(bash, tmp_path, command="kill -9 $$").text == "[Exit code 137.]"


def test_it_runs_in_the_workspace_with_no_input(tmp_path):
    assert call(bash, tmp_path, command="cat; pwd -P").text == f"{tmp_path.resolve()}\n"


def test_git_commit_with_no_message_opens_no_editor(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_EDITOR", "sleep 60 #")
    line = "git init -q; git -c user.name=A -c user.email=a@example.com commit --allow-empty"
    assert "empty commit message" in call(bash, tmp_path, command=line, timeout=20).text


def test_a_missing_workspace_is_an_error(tmp_path):
    assert "Cannot start bash" in call(bash, tmp_path / "gone", command="true").text


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_timeout_kills_the_group_and_keeps_the_output(tmp_path, backend):
    for seconds in limits(0.5):
        work = calling(bash, command=f"echo begun; {STUBBORN} sleep 600", timeout=seconds)
        output = anyio.run(run, work, local(tmp_path), backend=backend).unwrap()
        if (tmp_path / "pid").exists():
            break
    assert output.is_error
    assert output.text.startswith("begun\n")
    assert f"timed out after {seconds:g} s" in output.text
    assert anyio.run(gone, tmp_path)


def test_a_child_in_a_group_of_its_own_ends_too(tmp_path):
    inner = "echo $$ > draft; mv draft pid; exec sleep 600"
    call(bash, tmp_path, command=f"timeout 600 sh -c '{inner}' & until [ -f pid ]; do :; done")
    assert anyio.run(gone, tmp_path)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelling_kills_the_group(tmp_path, backend):
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(run, calling(bash, command=f"{STUBBORN} wait"), local(tmp_path))
            while not (tmp_path / "pid").exists():
                await anyio.sleep(0.01)
            group.cancel_scope.cancel()
        return await gone(tmp_path)

    assert anyio.run(main, backend=backend)


def test_a_background_job_neither_holds_the_call_nor_outlives_it(tmp_path):
    command = f"{STUBBORN} until [ -f pid ]; do sleep 0.01; done; echo done"
    output = call(bash, tmp_path, command=command)
    assert (output.text, output.is_error) == ("done\n", False)
    assert anyio.run(gone, tmp_path)


def test_endless_output_takes_little_memory(tmp_path):
    tracemalloc.start()
    try:
        text = call(bash, tmp_path, command="echo first; yes | head -c 100000000; echo last").text
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert text.startswith("first\n")
    assert text.endswith("last\n")
    assert "99,000,011 bytes of output were dropped" in text
    assert "timed out" in call(bash, tmp_path, command="yes", timeout=0.2).text


def test_provider_keys_stay_out_of_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key-for-a-test")
    monkeypatch.setenv("SHOP_API_KEY", "the project's own")
    command = 'echo "${OPENAI_API_KEY-unset}, $SHOP_API_KEY"'
    assert call(bash, tmp_path, command=command).text == "unset, the project's own\n"
