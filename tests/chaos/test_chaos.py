import pytest

from tests.chaos.run import run
from tests.support.models import tiny_model


@pytest.mark.long
async def test_a_short_chaos_run_loses_and_changes_nothing(tmp_path):
    model = tiny_model(tmp_path, small_vocabulary=True)
    report = await run(model, requests=400, fault_count=8, seed=0)
    assert (report.failed, report.changed, report.bystanders_lost) == ([], [], [])
    assert report.retries > 0
    assert report.fetched_tokens > 0
