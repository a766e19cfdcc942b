"""`python -m e2e.harness [COMMAND...]`: a local cluster for as long as a command or shell runs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from e2e.harness.local import LocalCluster
from e2e.harness.tools import installed_tools


def main(command: list[str]) -> int:
    cluster = LocalCluster(Path(tempfile.mkdtemp(prefix="disagg-cluster-")), installed_tools())
    print(f"The cluster's logs are in {cluster.folder}", file=sys.stderr)
    with cluster.running():
        cluster.install_lws()
        environment = os.environ | {
            "KUBECONFIG": str(cluster.folder / "kubeconfig"),
            "PATH": f"{cluster.tools}:{os.environ['PATH']}",
        }
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [os.environ.get("SHELL", "sh")]))
