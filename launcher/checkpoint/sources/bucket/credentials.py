"""Reads the settings that each cloud's own tools use but obstore ignores."""

import configparser
import os
from pathlib import Path
from typing import Any

from server.errors import LaunchError
from server.files import read_bytes, read_text

_AWS_IDENTITIES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)
_AWS_KEYS = ("access_key_id", "secret_access_key", "session_token")
_CONNECTION_KEYS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}


def store_config(scheme: str) -> dict[str, str]:
    return {"s3": _aws, "gs": dict[str, str], "az": _azure}[scheme]()


def client_config(scheme: str, config: dict[str, str]) -> dict[str, Any]:
    variables = [value for name, value in os.environ.items() if name.startswith(_PREFIXES[scheme])]
    client: dict[str, Any] = {}
    if any(value.startswith("http://") for value in (*variables, *config.values())):
        client["allow_http"] = True
    if scheme == "s3" and (bundle := os.environ.get("AWS_CA_BUNDLE")):
        client["root_certificate"] = read_bytes(Path(bundle))
    return client


def _aws() -> dict[str, str]:
    """Read the AWS profile, for the settings that the environment does not give."""
    env, name = os.environ, os.environ.get("AWS_PROFILE") or "default"
    title = name if name == "default" else f"profile {name}"
    profile = _section(env.get("AWS_CONFIG_FILE") or "~/.aws/config", title)
    profile |= _section(env.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", name)
    config = {}
    if "region" in profile and not (env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")):
        config["region"] = profile["region"]
    if "endpoint_url" in profile and not any(key.startswith("AWS_ENDPOINT") for key in env):
        config["endpoint"] = profile["endpoint_url"]
    if any(map(env.get, _AWS_IDENTITIES)):
        return config
    keys = {key: profile[f"aws_{key}"] for key in _AWS_KEYS if f"aws_{key}" in profile}
    needs_login = profile.keys() & {"role_arn", "sso_role_name", "credential_process"}
    # Without keys, obstore would fall back to the machine's role, which is another identity.
    if needs_login or (name != "default" and not keys):
        raise LaunchError(
            f"The AWS profile {name} has no static access keys. Run "
            '`eval "$(aws configure export-credentials --format env)"` first.'
        )
    return config | keys


def _section(file: str, name: str) -> dict[str, str]:
    if not os.path.isfile(path := os.path.expanduser(file)):
        return {}
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(read_text(Path(path)))
    except configparser.Error:  # its message quotes the line, which may hold a key
        raise LaunchError(f"{path} is not a valid AWS profile file. Correct it.") from None
    return dict(parser[name]) if name in parser else {}


def _azure() -> dict[str, str]:
    """Read the environment variables that the `az` command uses."""
    connection = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    parts = (part.partition("=") for part in connection.split(";"))
    config = {_CONNECTION_KEYS[key]: value for key, _, value in parts if key in _CONNECTION_KEYS}
    for name, key in (("ACCOUNT", "account_name"), ("KEY", "account_key")):
        if value := os.environ.get(f"AZURE_STORAGE_{name}"):
            config.setdefault(key, value)
    return config
