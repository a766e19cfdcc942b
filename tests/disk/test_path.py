"""A path that can never work stops a worker at its start. A disk in trouble does not."""

import errno
import os
import tempfile
import threading
from pathlib import Path

import pytest

from disagg_api.errors import ConfigError
from disagg_api.spec.disk import Disk
from disagg_worker.kv_disk.folder import FOLDER_NAME, Folder
from disagg_worker.server import disk
from tests.support.workers import worker_process


def check(path):
    return disk.check_disk_path(Disk(path=str(path)))


def fail_writes(monkeypatch, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "mkdir", fail)
    monkeypatch.setattr(tempfile, "TemporaryFile", fail)


def test_a_worker_names_the_fault_before_it_looks_for_its_model(tmp_path):
    (file := tmp_path / "file").touch()
    engine = {"device": "cpu", "kvCache": {"disk": {"path": str(file)}}}
    with worker_process(tmp_path, {"model": {"name": str(tmp_path)}, "engine": engine}) as worker:
        assert worker.wait(60) != 0
    assert f"cannot keep blocks in '{file}' (Not a directory); give the path" in worker.last_words


@pytest.mark.parametrize("name", ["file/below", "dangling", "loop", "x" * 300])
async def test_a_path_that_can_be_no_folder_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "not" / "mounted")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ConfigError, match="give the path of a folder"):
        await check(tmp_path / name)


@pytest.mark.parametrize(
    ("code", "fix"), [(errno.EACCES, "write access"), (errno.EROFS, "mount a writable volume")]
)
async def test_a_place_that_takes_no_writes_is_refused(tmp_path, monkeypatch, code, fix):
    fail_writes(monkeypatch, code)
    with pytest.raises(ConfigError, match=fix):
        await check(tmp_path)


async def test_a_new_tier_is_made_and_may_later_be_read_only(tmp_path, monkeypatch, caplog):
    await check(tmp_path / "new")
    assert [each.name for each in (tmp_path / "new").rglob("*")] == [FOLDER_NAME, "partial"]
    fail_writes(monkeypatch, errno.EROFS)
    await check(tmp_path / "new")
    assert not caplog.text


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
async def test_a_full_or_failing_disk_is_only_a_warning(tmp_path, monkeypatch, caplog, code):
    fail_writes(monkeypatch, code)
    await check(tmp_path)
    assert os.strerror(code) in caplog.text


async def test_a_disk_that_hangs_does_not_keep_a_worker_from_starting(
    tmp_path, monkeypatch, caplog
):
    answers = threading.Event()
    monkeypatch.setattr(Folder, "check", lambda _: answers.wait())
    monkeypatch.setattr(disk, "CHECK_LIMIT_S", 0.01)
    await check(tmp_path)
    answers.set()
    assert "no answer in" in caplog.text
