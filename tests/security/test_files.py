"""Key files and certificates, as people save them and as they get them wrong."""

import os
from datetime import UTC, datetime

import pytest
import trustme
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization

from disagg_api.errors import ConfigError
from disagg_api.security.certificates import mutual_tls, router_tls
from disagg_api.security.keys import MAX_KEYS, api_keys
from disagg_api.spec.security import ApiKeys, MutualTls, RouterTls
from disagg_api.spec_file import parse_spec
from disagg_cli.main import main
from tests.support.certificates import issue

EXPIRED = {"not_after": datetime(2020, 1, 1, tzinfo=UTC)}


def keys_in(path):
    return api_keys(ApiKeys(path=str(path))).current()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_key_file_may_come_from_any_editor(tmp_path, encoding, newline):
    text = newline.join(["sk-one ", "", "# sk-old", "\tsk-two"])
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    keyring = keys_in(tmp_path / "keys")
    offers = ["sk-one", "sk-two", "sk-old", "# sk-old", "", "sk-on", "sk-one1", "\udcff"]
    assert list(filter(keyring.find, offers)) == ["sk-one", "sk-two"]


def test_a_folder_is_read_as_the_kubelet_mounts_a_secret(tmp_path):
    (tmp_path / "..2025").mkdir()
    (tmp_path / "..data").symlink_to("..2025")
    for team in ("a", "b"):
        (tmp_path / "..2025" / team).write_text(f"sk-{team}")
        (tmp_path / team).symlink_to(f"..data/{team}")
    (tmp_path / "a~").write_text("sk-revoked")
    assert list(filter(keys_in(tmp_path).find, ["sk-a", "sk-b", "sk-revoked"])) == ["sk-a", "sk-b"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: None, "there is no file"),
        (os.mkfifo, "there is no file"),
        (lambda path: path.mkdir(), "has no key"),
        (lambda path: path.write_text("\n# none\n"), "has no key"),
        (lambda path: path.write_text("ok\nalice: hunter2"), "line 2: a key is"),
        (lambda path: path.write_text("k group=a group=hunter2"), "each of these once"),
        (lambda path: path.write_text("hunter2 tokensPerMinute=0"), "line 1: a key is"),
        (lambda path: path.write_text("hunter2\nhunter2 operator"), "line 2: this key is listed"),
        (lambda path: path.write_bytes(b"hunter2\xff"), "not Unicode"),
        (
            lambda path: path.write_text("".join(f"hunter2{n}\n" for n in range(MAX_KEYS + 1))),
            "over 1000 keys",
        ),
        (lambda path: path.write_text("hunter2" * (1 << 18)), "over 1 MiB"),
    ],
)
def test_a_bad_key_file_is_refused_and_not_quoted(tmp_path, make, words):
    make(tmp_path / "keys")
    with pytest.raises(ConfigError, match=rf"spec\.security\.apiKeys: .*{words}") as caught:
        keys_in(tmp_path / "keys")
    assert "hunter2" not in str(caught.value)


def encrypt(key):
    loaded = serialization.load_pem_private_key(key.read_bytes(), None)
    password = serialization.BestAvailableEncryption(b"password")
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key.write_bytes(loaded.private_bytes(*formats, password))


def swap_key(folder):
    trustme.CA().issue_cert("disagg").private_key_pem.write_to_path(folder / "tls.key")


def cut(file):
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:2] + lines[3:]))


@pytest.mark.parametrize(
    ("field", "load", "section"),
    [("tls", router_tls, RouterTls), ("mutualTls", mutual_tls, MutualTls)],
)
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: issue(folder, trustme.CA(), **EXPIRED), "has expired"),
        (lambda f: issue(f, trustme.CA(), not_before=datetime(2999, 1, 1, tzinfo=UTC)), "not yet"),
        (swap_key, "is not the key of tls.crt"),
        (lambda folder: encrypt(folder / "tls.key"), "is encrypted"),
        (lambda folder: (folder / "tls.key").unlink(), "there is no file"),
        (lambda folder: (folder / "tls.crt").write_text("LS0tLS1CRUdJTg=="), "no certificate"),
        (lambda folder: cut(folder / "tls.crt"), "damaged"),
    ],
)
def test_a_bad_certificate_names_its_field(tmp_path, authority, field, load, section, spoil, words):
    source = section(**issue(tmp_path, authority))
    spoil(tmp_path)
    with pytest.raises(ConfigError, match=rf"spec\.security\.{field}: .*{words}"):
        load(source)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder, ca: issue(folder, ca, "other"), "Hostname mismatch.*peerName"),
        (lambda folder, ca: issue(folder, ca, trusted=trustme.CA()), "issuer.*signed by ca.crt"),
        (lambda folder, _: cut(folder / "ca.crt"), "ca.crt' is damaged"),
    ],
)
def test_a_certificate_that_peers_would_refuse_is_refused(tmp_path, authority, spoil, words):
    source = MutualTls(**issue(tmp_path, authority))
    spoil(tmp_path, authority)
    with pytest.raises(ConfigError, match=words):
        mutual_tls(source)


def test_a_section_needs_a_source_and_a_laptop_needs_a_path():
    with pytest.raises(ConfigError, match=r"security\.apiKeys.*give `secret`"):
        parse_spec({"model": {"name": "m"}, "security": {"apiKeys": {}}})
    result = CliRunner().invoke(main, ["serve", "--set=security.apiKeys.secret=keys"])
    assert result.exit_code == 2
    assert "spec.security.apiKeys.path: only a cluster" in result.output
