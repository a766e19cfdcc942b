"""The chart's PodMonitors, dashboards and alerts, against a real Prometheus and real load."""

import itertools
import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from e2e.harness.chart import CHART
from e2e.harness.client import Client
from e2e.harness.deployment import Deployment, tiny_spec
from e2e.harness.prometheus import prometheus
from e2e.harness.waiting import wait_for

ALERT_CASES = yaml.safe_load(Path(__file__).with_name("alert_cases.yaml").read_text())
# Whatever the tiny model says next has been said before, so there is always an n-gram to draft.
EVERY_TOKEN = list(range(3, 253))


@pytest.fixture(scope="module")
def rendered(cluster, release):
    values = [f"--set=monitoring.{part}=true" for part in ("podMonitors", "alerts", "dashboards")]
    values.append("--set=monitoring.labels.release=stack")
    text = cluster.helm("template", "disagg", CHART, "-n", release.namespace, *values)
    objects = filter(None, yaml.safe_load_all(text))
    return [item for item in objects if item["metadata"]["labels"].get("release") == "stack"]


def of_kind(objects, kind):
    return [item for item in objects if item["kind"] == kind]


@pytest.fixture(scope="module")
def rules(rendered):
    (rule_file,) = of_kind(rendered, "PrometheusRule")
    return {rule["alert"]: rule for group in rule_file["spec"]["groups"] for rule in group["rules"]}


def dashboard_queries(rendered, deployment):
    (config_map,) = of_kind(rendered, "ConfigMap")
    values = {"namespace": deployment.namespace, "deployment": deployment.name}
    for dashboard in map(json.loads, config_map["data"].values()):
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        for variable in dashboard["templating"]["list"]:
            if match := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
                queries.append(f'{match[1]} and on ({match[2]}) up{{{match[2]}!=""}}')
        for query in queries:
            yield re.sub(r"\$(\w+)", lambda name: values.get(name[1], "1m"), query)


def test_every_query_has_data_from_a_loaded_deployment(cluster, rendered, rules, namespace):
    deployment = Deployment(cluster, namespace, "watched")
    drafting = {"speculation": {"method": "ngram", "ngram": {"minMatch": 1}}}
    deployment.apply(tiny_spec({"decode": {"engine": drafting}}))
    deployment.wait_until_ready()
    client = Client(deployment)
    client.wait_until_ready(workers=2)
    queries = set(dashboard_queries(rendered, deployment))
    assert len(queries) > 30
    # An alert's own expression has data only when something is wrong.
    for rule in rules.values():
        queries |= set(re.findall(r"disagg_\w+(?:\{.*?\})?", rule["expr"]))
    starts = itertools.cycle(range(len(EVERY_TOKEN)))
    prompts = (EVERY_TOKEN[start:] + EVERY_TOKEN[:start] for start in starts)

    with prometheus(cluster, of_kind(rendered, "PodMonitor")) as ask:

        def all_have_data():
            for _ in range(3):
                client.tokens(next(prompts))
            for query in list(queries):
                if any(math.isfinite(float(series["value"][1])) for series in ask(query)):
                    queries.remove(query)
            return not queries

        try:
            wait_for("every query to have data", all_have_data, poll_s=1)
        finally:
            assert queries == set()

        def three_are_up():
            """A scrape has one second, so on a busy machine the latest may have failed."""
            targets = ask(f'up{{namespace="{namespace}"}} == 1')
            return len(targets) >= 3 and targets

        targets = wait_for("a good scrape of each pod", three_are_up)
        assert sorted(t["metric"].get("role", "") for t in targets) == ["", "decode", "prefill"]


def test_each_alert_has_a_runbook_line_and_a_case(rules):
    assert rules.keys() == ALERT_CASES.keys()
    assert all(rule["annotations"]["runbook"] for rule in rules.values())


@pytest.mark.parametrize("alert", ALERT_CASES)
def test_an_alert_fires_in_trouble_and_not_otherwise(rules, alert, tmp_path):
    assert shutil.which("promtool"), "install promtool, from Debian's package prometheus"
    rule, case = rules[alert], ALERT_CASES[alert]
    labels = case.get("labels", {"namespace": "team", "deployment": "chat"})
    annotations = {
        name: re.sub(r"\{\{ \$labels\.(\w+) \}\}", lambda label: labels[label[1]], text)
        for name, text in rule["annotations"].items()
    }
    firing = [{"exp_labels": labels | rule["labels"], "exp_annotations": annotations}]
    where = '{namespace="team", deployment="chat", pod="chat-0", '
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": series.replace("{", where), "values": values}
                for series, values in (case["calm"] | changes).items()
            ],
            "alert_rule_test": [{"eval_time": "25m", "alertname": alert, "exp_alerts": expected}],
        }
        for changes, expected in (({}, []), (case["trouble"], firing))
    ]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "a", "rules": [rule]}]}))
    (tmp_path / "tests.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": tests}))
    command = ["promtool", "test", "rules", tmp_path / "tests.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
