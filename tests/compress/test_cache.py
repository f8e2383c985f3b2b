"""Whatever happens to the cache, a job gets the right result."""

import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from convert_cli.compress import cache
from convert_cli.errors import InputError

KEYS = [cache.key(number) for number in range(40)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache/calibration"


@pytest.fixture
def job(tmp_path, folder):
    numbers = itertools.count()

    def start():
        (scratch := tmp_path / f"job-{next(numbers)}").mkdir()
        return cache.KeptResults(scratch)

    return start


def test_a_later_job_finds_a_result_and_no_one_else_can_read_it(job, folder):
    assert [job().computed(KEYS[0], lambda value=value: value) for value in (1, 2)] == [1, 1]
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="macOS has its own folder.")
def test_the_default_place_is_the_users_cache_folder(job, tmp_path, monkeypatch):
    monkeypatch.delenv(cache.FOLDER_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path))
    (results := job()).save(KEYS[0], 1)
    assert results.is_cache_used and results.place == "~/xdg/coreml-convert/calibration"
    assert (tmp_path / "xdg/coreml-convert/calibration" / KEYS[0]).is_file()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"\xfe" + data[100:]]
)
def test_a_damaged_result_is_computed_again_and_replaced(damage, job, folder):
    job().save(KEYS[0], 1)
    (folder / KEYS[0]).write_bytes(damage((folder / KEYS[0]).read_bytes()))
    assert [job().computed(KEYS[0], lambda value=value: value) for value in (2, 3)] == [2, 2]


def test_a_cache_that_cannot_be_made_only_costs_time(job, folder):
    folder.parent.write_text("a file")
    assert [job().computed(KEYS[0], lambda value=value: value) for value in (1, 2)] == [1, 2]


@pytest.mark.parametrize(("step", "code"), [("mkstemp", errno.EROFS), ("fdopen", errno.ENOSPC)])
def test_a_read_only_or_full_cache_still_serves(step, code, job, folder, monkeypatch):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    job().save(KEYS[0], 1)
    monkeypatch.setattr(cache.tempfile if step == "mkstemp" else cache.os, step, refuse)
    assert [job().computed(key, lambda: 2) for key in KEYS[:2]] == [1, 2]
    assert [file.name for file in folder.iterdir()] == KEYS[:1]


def test_the_last_room_on_a_disk_is_left_for_the_package(job, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**8))
    job().save(KEYS[0], 1)
    assert not list(folder.iterdir())


def test_the_limit_removes_what_was_used_longest_ago_and_only_our_files(job, folder, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "0.0001")
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    (folder / f"{KEYS[0]}abc.partial").write_text("left by a crash")
    for age, file in enumerate(folder.iterdir()):
        os.utime(file, (age, age))
    for age, key in enumerate(KEYS[:6], 10):
        job().save(key, "x" * 30_000)
        os.utime(folder / key, (age, age))
        assert job().has(KEYS[0])
    assert {file.name for file in folder.iterdir()} == {"notes.txt", KEYS[0], *KEYS[4:6]}


def test_jobs_that_evict_each_other_all_get_their_results(job, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "0.0001")

    def run(results):
        return [results.computed(key, lambda key=key: key * 300)[:64] for key in KEYS]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, [job() for _ in range(4)])) == [KEYS] * 4


@pytest.mark.parametrize("limit", ["10GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(limit, job, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, limit)
    with pytest.raises(InputError, match="COREML_CONVERT_CACHE_GB must be a number"):
        job()
