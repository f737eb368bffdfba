"""An endpoint whose certificate comes from a private authority."""

import ssl
import subprocess

import pytest
from conftest import need
from harness.endpoint import Reviewer
from harness.model import verdict
from harness.sandbox import write

import opencode_tools as tools

SAFE = verdict(True)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A folder with authority.pem, and server.pem, which that signed for 127.0.0.1."""
    need("openssl")
    folder = tmp_path_factory.mktemp("certificates")
    signed = "-CA authority.pem -CAkey authority.key -addext basicConstraints=CA:FALSE"
    for name, options in [
        ("authority", "-addext keyUsage=keyCertSign"),
        ("server", f"{signed} -addext subjectAltName=IP:127.0.0.1"),
    ]:
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} {options}"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command.split(), *files], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def reviewer(certificates, inside, model, monkeypatch):
    """Its model speaks TLS."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "server.pem", certificates / "server.key")

    def accept():
        connection, address = model.server.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    model.server.get_request = accept
    model.url = model.url.replace("http:", "https:")
    return Reviewer(inside, model, monkeypatch)


def test_the_authority_in_node_extra_ca_certs_is_trusted_for_the_name_that_it_signed(
    reviewer, model, certificates, monkeypatch
):
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(certificates / "authority.pem"))
    assert reviewer.ask(SAFE).rating == "safe"
    assert "mismatch" in str(reviewer.fails(SAFE, baseURL=model.url.replace("127.0.0.1", "localhost")))


def test_without_it_nothing_is_sent_or_retried_and_the_remedy_is_named(reviewer, model):
    problem = reviewer.fails(SAFE)
    assert "certificate of 127.0.0.1 is not accepted" in problem.cause and "NODE_EXTRA_CA_CERTS" in problem.remedy
    assert (model.requests, reviewer.waits) == ([], [])
    [(status, detail)] = tools.Doctor().check_models()
    assert (status, "NODE_EXTRA_CA_CERTS" in detail) == ("failed", True)


@pytest.mark.parametrize("content", [None, "not a certificate"])
def test_a_file_that_cannot_be_used_is_named_as_the_cause(reviewer, inside, monkeypatch, content):
    path = write(inside.home / "extra.pem", content) if content else inside.home / "missing.pem"
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(path))
    assert "NODE_EXTRA_CA_CERTS names no usable PEM file" in str(reviewer.fails(SAFE))


def test_such_a_file_does_not_keep_out_a_server_that_the_system_trusts(reviewer, inside, certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "authority.pem"))
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(inside.home / "missing.pem"))
    assert reviewer.ask(SAFE).rating == "safe"
