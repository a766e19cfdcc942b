"""The examples for platforms, whose files hold other objects beside the deployment."""

from pathlib import Path

import yaml

EXAMPLES = Path(__file__).parents[2] / "examples"
PLATFORM_EXAMPLES = sorted(EXAMPLES.glob("platforms/*.yaml"))


def objects_in(file):
    return list(yaml.safe_load_all(file.read_text()))


def is_foreign(item):
    """Whether it takes another project's CRD."""
    group = item["apiVersion"].rpartition("/")[0]
    return group not in ("", "serving.disagg.dev", "resource.k8s.io", "storage.k8s.io")
