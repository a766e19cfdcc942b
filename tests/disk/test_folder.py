"""The tier's files on a real file system."""

import errno
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from disagg_worker.kv_disk import folder as folder_module
from disagg_worker.kv_disk.file_format import HEADER_BYTES, header_of
from disagg_worker.kv_disk.folder import ABANDONED_S, Folder, Outcome

SIZE = 1000 - HEADER_BYTES


def key(number):
    return random.Random(number).randbytes(16)


def block(number):
    return memoryview(random.Random(-number).randbytes(SIZE))


def write(folder, *numbers):
    return folder.write({key(number): block(number) for number in numbers})


def kept(folder, numbers):
    return [number for number in numbers if folder.find(key(number), SIZE) is Outcome.GOOD]


def file_of(path, number):
    (file,) = path.rglob(f"{key(number).hex()}.kv")
    return file


def test_the_format_is_the_documented_one():
    header = header_of(bytes(range(16)), memoryview(b""))
    version_and_size = (1).to_bytes(8, "little") + bytes(8)
    # xxHash's own test vector for no input.
    checksum = bytes.fromhex("99aa06d3014798d86001c324468d497f")
    assert header == b"DISAGGKV" + version_and_size + bytes(range(16)) + checksum


def test_another_worker_reads_what_was_written_and_nobody_else_may(tmp_path):
    assert write(Folder(tmp_path / "new" / "place", 10_000), 1, 2) == 2
    other, into = Folder(tmp_path / "new" / "place", 10_000), memoryview(bytearray(SIZE))
    assert (other.read(key(2), into), into) == (Outcome.GOOD, block(2))
    assert other.read(key(3), into) is Outcome.ABSENT
    assert {path.stat().st_mode & 0o077 for path in tmp_path.glob("new/place/**/*")} == {0}


def test_any_damage_is_found_and_the_file_removed(tmp_path):
    folder, into = Folder(tmp_path, 1_000_000), memoryview(bytearray(SIZE))
    write(folder, 1, 2)
    file, good = file_of(tmp_path, 1), file_of(tmp_path, 1).read_bytes()
    places = [*range(HEADER_BYTES + 1), len(good) - 1]
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in places]
    for data in (*flipped, b"", good[:-1], bytes(len(good)), file_of(tmp_path, 2).read_bytes()):
        into[:] = block(1)  # What an earlier read left must not make up for a short file.
        file.write_bytes(data)
        assert folder.read(key(1), into) is Outcome.DAMAGED
        assert not file.exists()


def test_the_least_recently_used_go_first(tmp_path):
    folder = Folder(tmp_path, 10_000)
    write(folder, *range(10))
    for number in (9, 8, 7, 6, 5, 4, 3, 2, 1, 0):
        folder.touch(key(number), SIZE)
    write(folder, 10)
    assert kept(folder, range(11)) == [*range(8), 10]


def test_the_limit_holds_at_every_write_of_several_workers(tmp_path, monkeypatch):
    reserve, peaks = Folder._reserve, []

    def reserve_and_measure(self, *arguments):
        reserve(self, *arguments)
        # By inode, since a file may be renamed between the two listings.
        with (tmp_path / "disagg-kv" / "usage").open() as usage:
            folder_module.fcntl.flock(usage, folder_module.fcntl.LOCK_EX)
            files = {}
            for path in (*tmp_path.rglob("*.tmp"), *tmp_path.rglob("*.kv")):
                try:
                    files[path.stat().st_ino] = 1000
                except FileNotFoundError:
                    continue
        peaks.append(sum(files.values()))

    def work(first):
        folder = Folder(tmp_path, 20_000)
        for number in range(first, first + 30, 2):
            write(folder, number, number + 1)

    monkeypatch.setattr(Folder, "_reserve", reserve_and_measure)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(0, 400, 100)))
    assert 16_000 <= max(peaks) <= 20_000


@pytest.mark.parametrize("usage", [None, b"", b"nonsense" * 9])
def test_a_lost_count_is_made_again(tmp_path, usage):
    write(Folder(tmp_path, 10_000), *range(10))
    count = tmp_path / "disagg-kv" / "usage"
    count.unlink() if usage is None else count.write_bytes(usage)
    write(folder := Folder(tmp_path, 10_000), 10)
    assert len(kept(folder, range(11))) == 10


def test_a_lower_limit_takes_effect_and_bounds_a_batch(tmp_path):
    write(Folder(tmp_path, 10_000), *range(10))
    assert write(folder := Folder(tmp_path, 2000), 10, 11, 12) == 2
    assert kept(folder, range(13)) == [10, 11]
    with pytest.raises(OSError, match="larger than maxSize"):
        write(Folder(tmp_path, 999), 13)


def test_only_its_own_files_are_ever_removed(tmp_path):
    folder, root, name = Folder(tmp_path, 3000), tmp_path / "disagg-kv", "a" * 32
    write(folder, 0)
    (tmp_path / "elsewhere").mkdir()
    fan = file_of(tmp_path, 0).parent
    theirs = [tmp_path / f"{name}.kv", tmp_path / "elsewhere" / f"{name}.kv", fan / "notes.kv"]
    theirs += [root / "notes", root / "partial" / "notes.tmp"]
    abandoned, begun = root / "partial" / f"{name}.tmp", root / "partial" / f"{'b' * 32}.tmp"
    for file in (*theirs, abandoned):
        file.write_bytes(bytes(5000))
        os.utime(file, (time.time() - ABANDONED_S - 1,) * 2)
    begun.touch()
    (root / "00").symlink_to(tmp_path / "elsewhere")
    for number in range(1, 9):
        write(folder, number)
    assert all(file.exists() for file in (*theirs, begun))
    assert not abandoned.exists()
    assert kept(folder, [0, 8]) == [8]


def test_a_full_volume_leaves_no_partial_file_and_gives_up_old_blocks(tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = Folder(tmp_path, 1_000_000)
    write(folder, *range(10))
    monkeypatch.setattr(Path, "replace", no_space)
    with pytest.raises(OSError, match="No space"):
        write(folder, 10, 11)
    assert not list(tmp_path.rglob("*.tmp"))
    assert len(kept(folder, range(12))) == 9
