"""`make release`: the wheel, the source package, the chart and one install manifest."""

import email
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import click
import yaml
from hatchling.builders.sdist import SdistBuilder

from disagg_api import __version__
from e2e.harness.tools import REPO, installed_tools

NAMESPACE = "disagg"
# The group is the version in an image's tag.
IMAGE = re.compile(r"disagg-(?:control|worker):(\S+?)(?:-cpu|-cuda|-cuda-efa)?(?![\w.-])")


def build_source_package(folder: Path) -> Path:
    (file,) = SdistBuilder(str(REPO)).build(directory=str(folder))
    return Path(file)


def build_wheel(source_package: Path) -> Path:
    """From the source package, which shows that it is whole."""
    folder = source_package.parent
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-cache-dir", "--no-deps"]
    subprocess.run(
        [*pip, "--no-build-isolation", f"--wheel-dir={folder}", source_package],
        env=os.environ | {"DISAGG_NATIVE": "require"},
        check=True,
    )
    (wheel,) = folder.glob("*.whl")
    return wheel


def build_chart(folder: Path, registry: str | None) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        chart = shutil.copytree(REPO / "charts/disagg", Path(scratch, "disagg"))
        shutil.copy(REPO / "LICENSE", chart)
        if registry:
            values = chart / "values.yaml"
            values.write_text(IMAGE.sub(lambda name: f"{registry}/{name[0]}", values.read_text()))
        _helm("lint", "--strict", chart)
        _helm("package", chart, "--destination", folder)
    (package,) = folder.glob("*.tgz")
    return package


def build_manifest(chart: Path) -> Path:
    """All that `helm install` would make, for `kubectl apply`."""
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}
    objects = _helm("template", "disagg", chart, "--namespace", NAMESPACE, "--include-crds")
    manifest = chart.with_suffix(".yaml")
    manifest.write_text(
        "# Generated from the chart by `make release`.\n"
        + yaml.safe_dump(namespace)
        + objects.replace("managed-by: Helm", "managed-by: kubectl")
    )
    return manifest


def versions_in(file: Path) -> set[str]:
    """What the file says inside, whatever its name."""
    if file.suffix == ".whl":
        with zipfile.ZipFile(file) as wheel:
            (name,) = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
            return {email.message_from_bytes(wheel.read(name))["Version"]}
    if file.suffix == ".gz":
        return {email.message_from_string(_member(file, "PKG-INFO"))["Version"]}
    if file.suffix == ".tgz":
        chart = yaml.safe_load(_member(file, "Chart.yaml"))
        return {chart["version"], chart["appVersion"], *IMAGE.findall(_member(file, "values.yaml"))}
    text = file.read_text()
    return {*re.findall(r'app\.kubernetes\.io/version: "(.*)"', text), *IMAGE.findall(text)}


def _member(file: Path, name: str) -> str:
    with tarfile.open(file) as archive:
        (member,) = (each for each in archive if each.name.partition("/")[2] == name)
        content = archive.extractfile(member)
        assert content
        return content.read().decode()


def _helm(*arguments: str | Path) -> str:
    helm = shutil.which("helm") or installed_tools() / "helm"
    result = subprocess.run([helm, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise click.ClickException(result.stdout + result.stderr)
    return result.stdout


def _checked(file: Path) -> Path:
    if (found := versions_in(file)) != {__version__}:
        file.unlink()
        raise click.ClickException(
            f"{file.name} has version {' and '.join(sorted(found))}, and disagg_api.__version__ "
            f"is {__version__}; set one version, as docs/contributing.md describes"
        )
    click.echo(file)
    return file


@click.command()
@click.option("--registry", help="Where the images are pushed, to go before their names.")
@click.option("--tag", help="Fail unless this git tag is `v` and the version.")
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), default=REPO / "dist")
def main(registry: str | None, tag: str | None, output: Path) -> None:
    """Build a release, in place of any earlier one in the output folder."""
    if tag not in (None, f"v{__version__}"):
        raise click.ClickException(f"the tag is {tag}, and the version is {__version__}")
    output.mkdir(parents=True, exist_ok=True)
    for earlier in output.glob("disagg-[0-9]*"):
        earlier.unlink()
    _checked(build_manifest(_checked(build_chart(output, registry))))
    _checked(build_wheel(_checked(build_source_package(output))))


if __name__ == "__main__":
    main()
