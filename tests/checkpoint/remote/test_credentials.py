"""What the clients really read from the environment. Every identity service is a loopback mock."""

import json
import os
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from launcher.checkpoint.sources.bucket import store
from launcher.checkpoint.sources.bucket.credentials import store_config
from launcher.checkpoint.sources.bucket.store import Store
from server.errors import LaunchError

EXPIRY = "2099-01-01T00:00:00Z"
KEYS = {"AccessKeyId": "FROMROLE", "SecretAccessKey": "s", "Token": "t", "Expiration": EXPIRY}
ASSUMED = (
    "<Response><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>FROMROLE</AccessKeyId>"
    "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
    f"<Expiration>{EXPIRY}</Expiration></Credentials></AssumeRoleWithWebIdentityResult></Response>"
)
TOKEN = {"access_token": "FROMROLE", "expires_in": 3600}


class Cloud(BaseHTTPRequestHandler):
    """Gives out credentials, and refuses everything else."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers["content-length"] or 0)).decode()
        self.server.seen.append(f"{self.path} {self.headers['authorization']} {body}")
        answers = {"/v1/credentials": KEYS, "/computeMetadata/": TOKEN, "/oauth2/": TOKEN}
        answer = next((each for route, each in answers.items() if route in self.path), None)
        content = json.dumps(answer or self.path).encode()
        if "AssumeRoleWithWebIdentity" in self.path + body:
            answer = content = ASSUMED.encode()
        self.send_response(200 if answer else 403)
        self.send_header("content-length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def log_message(self, *args):
        """Keep the tests' output clean."""


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    with serving() as server:
        host = f"127.0.0.1:{server.server_port}"
        (token := tmp_path / "token").write_text("POD")
        monkeypatch.setattr(store, "LISTING_RETRIES", 0)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("HOME", str(tmp_path))
        for name in [name for name in os.environ if name.startswith(("CLOUDSDK_", "STORAGE_"))]:
            monkeypatch.delenv(name)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, host)
        endpoints = (
            "AWS_ENDPOINT_URL AWS_METADATA_ENDPOINT GOOGLE_BASE_URL AZURE_STORAGE_ENDPOINT "
            "AZURE_MSI_ENDPOINT AZURE_AUTHORITY_HOST AWS_ENDPOINT_URL_STS "
            "http_proxy https_proxy"
        )
        for name in endpoints.split():
            monkeypatch.setenv(name, f"http://{host}")

        def refusal(scheme, **variables):
            for name, value in variables.items():
                monkeypatch.setenv(name, value.format(url=f"http://{host}", token=token))
            with pytest.raises(LaunchError) as caught:
                Store(f"{scheme}://bucket/model").list()
            return str(caught.value)

        server.refusal, server.url = refusal, f"http://{host}"
        yield server


AZURE = {"AZURE_STORAGE_ACCOUNT": "me"}
EKS = {
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": "{url}/v1/credentials",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "{token}",
}
AKS = {"AZURE_CLIENT_ID": "c", "AZURE_TENANT_ID": "t", "AZURE_FEDERATED_TOKEN_FILE": "{token}"}


@pytest.mark.parametrize(
    ("scheme", "variables", "sent"),
    [
        ("s3", EKS | {"AWS_REGION": "eu-west-1"}, "Credential=FROMROLE/"),
        ("s3", {"AWS_SKIP_SIGNATURE": "true"}, " None"),
        ("gs", {}, "Bearer FROMROLE"),
        ("az", AZURE | AKS, "Bearer FROMROLE"),
        ("az", AZURE | {"AZURE_STORAGE_KEY": "a2V5"}, "SharedKey me:"),
        ("az", AZURE | {"AZURE_STORAGE_SAS_TOKEN": "sv=1&sig=HIDDEN"}, "sig=HIDDEN"),
        ("az", {"AZURE_STORAGE_CONNECTION_STRING": "AccountName=it;AccountKey=a2U="}, "Key it:"),
    ],
)
def test_the_usual_variables_sign_the_request(cloud, scheme, variables, sent):
    message = cloud.refusal(scheme, **variables)
    assert sent in cloud.seen[-1]
    assert message.startswith(f"The store refuses to list {scheme}://bucket/model (HTTP 403)")
    assert "HIDDEN" not in message


@pytest.mark.parametrize(
    ("scheme", "name", "value"),
    [
        ("s3", "AWS_ACCESS_KEY_ID", "HIDDEN\n"),
        ("s3", "AWS_SECRET_ACCESS_KEY", "HIDDEN\n"),
        ("s3", "AWS_SESSION_TOKEN", "HIDDEN\n"),
        ("s3", "AWS_REGION", "eu-west-1\n"),
        ("s3", "AWS_ENDPOINT_URL", "127.0.0.1:1"),
        ("gs", "GOOGLE_BASE_URL", "127.0.0.1:1"),
    ],
)
def test_a_malformed_variable_is_named(cloud, scheme, name, value):
    keys = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}
    message = cloud.refusal(scheme, **keys | {"GOOGLE_SKIP_SIGNATURE": "true", name: value})
    assert f". {name} " in message
    assert "HIDDEN" not in message


def test_a_web_identity_is_exchanged_over_tls(cloud, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = (
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=sts "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with serving(context) as sts:
        variables = {
            "AWS_WEB_IDENTITY_TOKEN_FILE": "{token}",
            "AWS_ROLE_ARN": "arn:aws:iam::1:role/r",
            "AWS_ENDPOINT_URL_STS": f"https://127.0.0.1:{sts.server_port}",
        }
        untrusted = cloud.refusal("s3", **variables)
        assert untrusted.startswith("No credentials for s3://bucket/model")
        assert "POD" not in untrusted
        cloud.refusal("s3", AWS_CA_BUNDLE=str(certificate))
    assert "WebIdentityToken=POD" in sts.seen[-1]
    assert "Credential=FROMROLE/" in cloud.seen[-1]


def test_no_credentials_at_all_are_named(cloud):
    assert cloud.refusal("s3").startswith("No credentials for s3://bucket/model")
    assert "AZURE_STORAGE_ACCOUNT" in cloud.refusal("az")


def test_an_aws_profile_gives_keys_and_region(cloud, tmp_path):
    (tmp_path / "aws-config").write_text(
        "[profile work]\nregion = eu-north-1\n[profile sso]\nsso_role_name = r\n"
    )
    credentials = tmp_path / "aws-credentials"
    credentials.write_text("[work]\naws_access_key_id = WORK\naws_secret_access_key = 100%\n")
    cloud.refusal("s3", AWS_PROFILE="work")
    assert "Credential=WORK/" in cloud.seen[-1]
    assert "/eu-north-1/s3/" in cloud.seen[-1]
    assert "export-credentials" in cloud.refusal("s3", AWS_PROFILE="sso")
    credentials.write_text("aws_secret_access_key = HIDDEN")
    assert "HIDDEN" not in cloud.refusal("s3")


WORK_KEYS = "aws_access_key_id = WORK\naws_secret_access_key = s\n"


@pytest.mark.parametrize(
    ("title", "variables"),
    [
        ("profile work", {"AWS_DEFAULT_PROFILE": "work"}),
        ('profile "my work"', {"AWS_PROFILE": "my work"}),
        ("profile default", {"AWS_SKIP_SIGNATURE": "false"}),
        ("default", EKS),
    ],
)
def test_a_profile_comes_before_the_machines_role(cloud, tmp_path, title, variables):
    (tmp_path / "aws-config").write_text(f"[{title}]\n{WORK_KEYS}")
    cloud.refusal("s3", **variables)
    assert "Credential=WORK/" in cloud.seen[-1]


@pytest.mark.parametrize("token", ["", "POD"])
def test_a_container_needs_no_token_file(cloud, token):
    uri = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "{url}/v1/credentials"}
    cloud.refusal("s3", **uri, AWS_CONTAINER_AUTHORIZATION_TOKEN=token)
    assert cloud.seen[0] == f"/v1/credentials {token} "
    assert "Credential=FROMROLE/" in cloud.seen[-1]


def test_each_clouds_own_way_to_name_an_endpoint(cloud, tmp_path, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"):
        monkeypatch.delenv(name)
    (tmp_path / "aws-config").write_text(
        f"[default]\n{WORK_KEYS}services = own\nendpoint_url = {cloud.url}/general\n"
        f"[services own]\ns3 =\n  endpoint_url = {cloud.url}/own\n"
    )
    assert store_config("s3")["endpoint"] == f"{cloud.url}/own"
    cloud.refusal("s3")
    assert cloud.seen[-1].startswith("/own/bucket")

    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"{cloud.url}/emulator")
    assert store_config("gs")["base_url"] == f"{cloud.url}/emulator"
    cloud.refusal("gs")
    assert cloud.seen[-1].startswith("/emulator/bucket")

    connection = "accountname=it; AccountKey=a2U=;EndpointSuffix=core.example"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    assert store_config("az")["endpoint"] == "https://it.blob.core.example"


def test_gclouds_login_is_found_in_its_own_folder(cloud, tmp_path, monkeypatch):
    (login := tmp_path / "application_default_credentials.json").write_text("{}")
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    assert store_config("gs") == {"application_credentials": str(login)}


@pytest.mark.parametrize(
    "setting",
    ["login_session", "sso_role_name", "web_identity_token_file", "credential_process", "services"],
)
def test_a_profile_setting_that_cannot_be_applied_is_refused(cloud, tmp_path, setting, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL_STS")
    (tmp_path / "aws-config").write_text(f"[default]\n{setting} = x\n")
    assert setting in cloud.refusal("s3", **EKS)
    assert cloud.seen == []


@pytest.mark.parametrize(
    ("scheme", "name", "others"),
    [
        ("s3", "AWS_DEFAULT_PROFILE", {"AWS_PROFILE": "another"}),
        ("s3", "AWS_WEB_IDENTITY_TOKEN_FILE", {}),
        ("s3", "AWS_EC2_METADATA_DISABLED", {}),
        ("s3", "AWS_USE_FIPS_ENDPOINT", {"AWS_ENDPOINT_URL": ""}),
        ("s3", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", {}),
        ("gs", "CLOUDSDK_AUTH_IMPERSONATE_SERVICE_ACCOUNT", {}),
        ("gs", "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", {"GOOGLE_BASE_URL": ""}),
        ("gs", "GOOGLE_CLOUD_UNIVERSE_DOMAIN", {"GOOGLE_BASE_URL": ""}),
        ("az", "AZURE_CLIENT_CERTIFICATE_PATH", AZURE),
        ("az", "AZURE_CLIENT_SECRET", AZURE),
        ("az", "AZURE_AUTHORITY_HOST", AZURE | {"AZURE_STORAGE_ENDPOINT": ""}),
        ("az", "AZURE_STORAGE_CONNECTION_STRING", AZURE),
    ],
)
def test_a_variable_that_cannot_be_applied_is_refused(cloud, monkeypatch, scheme, name, others):
    for variable, value in (others | {name: "true"}).items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(LaunchError, match=name):
        store_config(scheme)
