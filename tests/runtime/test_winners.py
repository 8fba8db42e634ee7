"""The saved results of tuning."""

import os
import subprocess
import sys

import pytest

from vggkernels.runtime import winners
from vggkernels.runtime.winners import Winner, recalled

FIRST, SECOND = Winner("first", 1.5), Winner("second", 2.5)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def in_a_new_process(card, contest, found):
    winners._known.clear()
    return recalled(card, contest, lambda: found)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_result_holds_for_one_contest_card_and_version(monkeypatch):
    assert in_a_new_process("A/100", 1, FIRST) == FIRST
    assert in_a_new_process("A/100", 1, SECOND) == FIRST
    assert in_a_new_process("A/100", 2, SECOND) == SECOND
    assert in_a_new_process("B", 1, SECOND) == SECOND
    monkeypatch.setattr(winners, "DIGEST", "upgraded")
    assert in_a_new_process("A/100", 1, SECOND) == SECOND


@pytest.mark.parametrize(
    "content",
    [b"", b'{"name": "fi', b"[]", b'{"name": "\xff", "microseconds": 1}', b'{"name": "a", "microseconds": -1}'],
)
def test_a_damaged_file_is_ignored_with_a_warning_and_replaced(folder, content):
    in_a_new_process("card", 1, FIRST)
    [path] = files(folder)
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="damaged"):
        assert in_a_new_process("card", 1, SECOND) == SECOND
    assert in_a_new_process("card", 1, FIRST) == SECOND


def test_a_folder_that_cannot_be_written_costs_only_a_warning(folder):
    (folder / "vggkernels").touch()
    with pytest.warns(UserWarning, match="cannot be saved"):
        assert in_a_new_process("card", 1, FIRST) == FIRST
    assert recalled("card", 1, lambda: SECOND) == FIRST


def test_processes_that_save_at_once_lose_nothing(folder):
    program = (
        "import sys; from vggkernels.runtime.winners import *; print(flush=True); input();"
        "[recalled('card', (who, i), lambda: Winner(who, 1)) for i in range(200) for who in ('both', sys.argv[1])]"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", program, name], **pipes) for name in "ab"]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    assert all(b"tuning" not in process.communicate(timeout=120)[1] for process in processes)
    assert len(files(folder)) == 600
    for owner in ("a", "b", "both"):
        assert {in_a_new_process("card", (owner, i), FIRST).name for i in range(200)} == {owner}
