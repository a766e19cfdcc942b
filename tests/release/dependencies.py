"""What an install of disagg brings in, by the metadata of the packages in this environment."""

import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from e2e.harness.tools import REPO

PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
WORKER_REQUIREMENTS = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["worker"]]


def needed_for(*extras, without=()):
    """Each package's name and distribution. `without` drops some, and what they alone need."""
    found, seen = {}, set()
    waiting = [("disagg", extra) for extra in ("", *extras)]
    while waiting:
        name, extra = item = waiting.pop()
        if item in seen or name in without:
            continue
        seen.add(item)
        if name == "disagg":
            lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
        else:
            found[name] = metadata.distribution(name)
            lines = found[name].requires or []
        for each in map(Requirement, lines):
            if each.marker is None or each.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(each.name), its) for its in ("", *each.extras)]
    return found
