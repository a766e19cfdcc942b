"""Local CPU workers divide the cores for as long as several are computing."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_worker.server import core_sharing
from disagg_worker.server.core_sharing import ROW, CoreTable, claim_for, threads_for
from tests.support.properties import seeded


@pytest.fixture
def tables(tmp_path):
    path = tmp_path / "cores"
    path.write_bytes(bytes(3 * ROW.size))
    return [CoreTable(path, row, 16) for row in range(3)]


def test_a_lone_worker_has_every_core_and_gives_some_up_only_while_another_computes(tables):
    prefill, decode, _ = tables
    assert prefill.claim(1) == 16
    assert (decode.claim(claim_for(1.3)), prefill.claim(1)) == (12, 4)
    decode.claim(0)
    assert prefill.claim(1) == 16


def test_a_dead_worker_s_claim_lapses(tables, monkeypatch):
    dead, alive, _ = tables
    dead.claim(1)
    later = time.monotonic() + 2 * core_sharing.LEASE_S
    monkeypatch.setattr(core_sharing.time, "monotonic", lambda: later)
    assert alive.claim(1) == 16


@seeded(100)
@given(st.lists(st.just(0.0) | st.floats(1, 8), min_size=1, max_size=8), st.integers(1, 128))
def test_every_core_goes_to_one_worker_and_none_is_left_without(claims, cores):
    threads = [threads_for(claims, row, cores) for row, claim in enumerate(claims) if claim]
    assert sum(threads) == (max(cores, len(threads)) if threads else 0)
    assert all(threads)
