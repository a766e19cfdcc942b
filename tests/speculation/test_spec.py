"""Settings that cannot work are refused, with the field's name."""

import pytest

from disagg_api.errors import ConfigError
from disagg_api.spec_file import parse_spec

MARKERS = {"beginThinkingToken": 7, "endThinkingToken": 8}


def spec(both=None, prefill=None, decode=None, prefill_replicas=1):
    return parse_spec(
        {
            "model": {"name": "m"},
            "engine": {"speculation": both or {}},
            "prefill": {"replicas": prefill_replicas, "engine": {"speculation": prefill or {}}},
            "decode": {"engine": {"speculation": decode or {}}},
        }
    )


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"both": {"method": "eagle3"}}, "model"),
        ({"both": {"method": "draft"}}, "model"),
        ({"both": {"method": "mtp", "model": "h"}}, "model"),
        ({"both": {"model": "h"}}, "model"),
        ({"both": {"method": "ngram", "revision": "r"}}, "revision"),
        ({"decode": {"method": "mtp"}}, "method"),
        ({"prefill": {"method": "mtp"}, "decode": {"method": "ngram"}}, "method"),
        ({"both": {"method": "draft", "model": "a"}, "decode": {"model": "b"}}, "model"),
        ({"both": {"acceptance": "rejection"}}, "acceptance"),
        ({"both": {"method": "ngram", "acceptance": "rejection"}}, "acceptance"),
        ({"both": {"method": "mtp", "acceptance": "relaxed"}}, "relaxed"),
        ({"both": {"method": "mtp", "relaxed": MARKERS}}, "relaxed"),
        ({"both": {"method": "mtp", "ngram": {"minMatch": 1}}}, "ngram"),
        ({"both": {"method": "ngram", "ngram": {"minMatch": 5, "maxMatch": 4}}}, "ngram.minMatch"),
    ],
)
def test_refused(settings, field):
    with pytest.raises(ConfigError, match=rf"engine\.speculation\.{field}: "):
        spec(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"decode": {"method": "ngram"}},
        {"decode": {"method": "mtp"}, "prefill_replicas": 0},
        {"both": {"method": "mtp"}, "decode": {"draftTokens": 5, "acceptance": "rejection"}},
        {"both": {"method": "mtp", "relaxed": MARKERS}, "decode": {"acceptance": "relaxed"}},
    ],
)
def test_the_roles_may_differ_in_what_leaves_the_kv_alone(settings):
    assert spec(**settings).engine_for("decode").speculation.most_drafts
