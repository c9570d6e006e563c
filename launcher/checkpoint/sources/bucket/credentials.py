"""Reads the settings that each cloud's own tools use but obstore ignores, for `Store`.

obstore falls back to the machine's identity and to the public cloud, so a setting that selects
another identity or endpoint is either applied or refused.
"""

import os
import re
from pathlib import Path
from typing import Any

from launcher.checkpoint.sources.bucket import aws
from server.errors import LaunchError
from server.files import read_bytes

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}

_CONNECTION_KEYS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}
_AZURE_IDENTITIES = (
    r"AZURE_(STORAGE_)?((ACCOUNT|ACCESS|MASTER|SAS)_KEY|(SAS_)?TOKEN|CLIENT_SECRET)"
    r"|AZURE_(FEDERATED_TOKEN_FILE|USE_AZURE_CLI|CREDENTIAL_TYPE|SKIP_SIGNATURE)"
)
_GOOGLE_IDENTITIES = (
    r"GOOGLE_(APPLICATION_CREDENTIALS|SERVICE_ACCOUNT\w*|BEARER_TOKEN|SKIP_SIGNATURE)"
)
_GCLOUD_IDENTITIES = (
    r"CLOUDSDK_AUTH_(IMPERSONATE_SERVICE_ACCOUNT|CREDENTIAL_FILE_OVERRIDE|ACCESS_TOKEN(_FILE)?)"
)
_GCLOUD_LOGIN = "application_default_credentials.json"


def store_config(scheme: str) -> dict[str, str]:
    return {"s3": aws.store_config, "gs": _google, "az": _azure}[scheme]()


def client_config(scheme: str, config: dict[str, str]) -> dict[str, Any]:
    variables = [value for name, value in os.environ.items() if name.startswith(_PREFIXES[scheme])]
    client: dict[str, Any] = {}
    if any(value.startswith("http://") for value in (*variables, *config.values())):
        client["allow_http"] = True
    if scheme == "s3" and (bundle := aws.Profile().get("ca_bundle")):
        client["root_certificate"] = read_bytes(Path(bundle).expanduser())
    return client


def _google() -> dict[str, str]:
    env, config = os.environ, {}
    if not env.get("GOOGLE_BASE_URL"):
        if host := env.get("STORAGE_EMULATOR_HOST"):
            config["base_url"] = (host if "://" in host else f"http://{host}").rstrip("/")
        elif (name := _find_variable("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE")) or env.get(
            name := "GOOGLE_CLOUD_UNIVERSE_DOMAIN"
        ) not in (None, "", "googleapis.com"):
            raise _unsupported_error(name, "GOOGLE_BASE_URL")
    if _find_variable(_GOOGLE_IDENTITIES):
        return config
    if config:  # Google's own clients send no credentials to an emulator
        return config | {"skip_signature": "true"}
    if name := _find_variable(_GCLOUD_IDENTITIES):
        raise _unsupported_error(name, "GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_BEARER_TOKEN")
    if folder := env.get("CLOUDSDK_CONFIG"):
        if os.path.isfile(login := os.path.join(folder, _GCLOUD_LOGIN)):
            return {"application_credentials": login}
        if os.path.isfile(other := os.path.expanduser(f"~/.config/gcloud/{_GCLOUD_LOGIN}")):
            raise LaunchError(
                f"CLOUDSDK_CONFIG has no {_GCLOUD_LOGIN}, and {other} may be another identity. "
                "Run `gcloud auth application-default login`, or unset CLOUDSDK_CONFIG."
            )
    return {}


def _azure() -> dict[str, str]:
    """Read the environment variables that the `az` command and Azure's SDK use."""
    env, parts = os.environ, _connection_string()
    config = {_CONNECTION_KEYS[key]: parts[key] for key in parts.keys() & _CONNECTION_KEYS.keys()}
    for name, key in (("ACCOUNT", "account_name"), ("KEY", "account_key")):
        if value := env.get(f"AZURE_STORAGE_{name}"):
            config.setdefault(key, value)
    if not ("endpoint" in config or _find_variable("AZURE_(STORAGE_)?ENDPOINT")):
        config |= _azure_endpoint(parts, config)
    if config.keys() & {"account_key", "sas_key", "use_emulator"}:
        return config
    if not _find_variable(_AZURE_IDENTITIES):
        if name := _find_variable("AZURE_(CLIENT_CERTIFICATE_PATH|USERNAME)"):
            raise _unsupported_error(name, "AZURE_CLIENT_SECRET, or AZURE_USE_AZURE_CLI=true")
    elif name := _find_variable("AZURE_((STORAGE_)?CLIENT_SECRET|FEDERATED_TOKEN_FILE)"):
        ids = ("AZURE_(STORAGE_)?CLIENT_ID", "AZURE_(STORAGE_)?(TENANT|AUTHORITY)_ID")
        has_key = _find_variable(r"AZURE_STORAGE_(\w+_KEY|(SAS_)?TOKEN)")
        if not (has_key or all(map(_find_variable, ids))):
            raise LaunchError(f"{name} needs AZURE_CLIENT_ID and AZURE_TENANT_ID. Set both.")
    return config


def _connection_string() -> dict[str, str]:
    """Parse the connection string. Its keys are not case-sensitive."""
    text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    pairs = (part.partition("=") for part in text.split(";"))
    parts = {key.strip().lower(): value.strip() for key, _, value in pairs if value.strip()}
    if "developmentstorageproxyuri" in parts:
        raise _unsupported_error(
            "The connection string's DevelopmentStorageProxyUri", "BlobEndpoint"
        )
    if text.strip() and not parts.keys() & _CONNECTION_KEYS.keys():
        raise LaunchError("AZURE_STORAGE_CONNECTION_STRING names no account. Correct it.")
    return parts


def _azure_endpoint(parts: dict[str, str], config: dict[str, str]) -> dict[str, str]:
    env = os.environ
    if endpoint := env.get("AZURE_STORAGE_SERVICE_ENDPOINT"):
        return {"endpoint": endpoint}
    account = config.get("account_name") or env.get("AZURE_STORAGE_ACCOUNT_NAME")
    if account and (suffix := parts.get("endpointsuffix")):
        protocol = parts.get("defaultendpointsprotocol", "https").lower()
        return {"endpoint": f"{protocol}://{account}.blob.{suffix}"}
    name = _find_variable("AZURE_(STORAGE_)?AUTHORITY_HOST")
    if name and not re.search(r"login\.(microsoftonline\.com|windows\.net)/?$", env[name]):
        raise LaunchError(
            f"{name} is not the public cloud's. Set AZURE_STORAGE_ENDPOINT to the account's URL."
        )
    return {}


def _find_variable(pattern: str) -> str:
    """Return the name of a variable that matches, and is neither empty nor false, or else ""."""
    names = (name for name, value in os.environ.items() if value.lower() not in ("", "false"))
    return next((name for name in names if re.fullmatch(pattern, name)), "")


def _unsupported_error(setting: str, alternative: str) -> LaunchError:
    return LaunchError(f"{setting} is not supported. Set {alternative} in its place.")
