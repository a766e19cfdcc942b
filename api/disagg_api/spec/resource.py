"""The custom resource's names, and the rule for a deployment's own."""

import re

from disagg_api.errors import ConfigError

GROUP = "serving.disagg.dev"
VERSION = "v1alpha1"
KIND = "DisaggDeployment"

# A pod's controller-revision-hash label holds 63 characters, and for the last group of a
# LeaderWorkerSet it is "<name>-prefill-<7 of revision>-999-<10 of hash>".
MAX_NAME_LENGTH = 32
NAME_PATTERN = "[a-z]([-a-z0-9]*[a-z0-9])?"
NAME_RULE = (
    f"metadata.name: use at most {MAX_NAME_LENGTH} lower-case letters, digits and hyphens, from a "
    "letter to a letter or digit, as the names of the Service and the pods are made from it"
)


def check_name(name: str) -> None:
    """Refuses a deployment's name that would not work on a cluster."""
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(NAME_PATTERN, name):
        raise ConfigError(NAME_RULE)
