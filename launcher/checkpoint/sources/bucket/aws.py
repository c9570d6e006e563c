"""Reads the AWS variables and profile settings that obstore ignores, for `credentials`.

The order of precedence is botocore's. obstore falls back to the machine's role and to the public
cloud, so a setting that selects another identity or endpoint is either applied or refused.
"""

import configparser
import os
from functools import cache
from pathlib import Path

from server.errors import LaunchError
from server.files import read_text
from server.memory_file import create_memory_file

_KEYS = ("access_key_id", "secret_access_key", "session_token")
# These profile settings take precedence over a web identity in the environment.
_ROLE_SETTINGS = ("source_profile", "credential_source")
_LOGIN_SETTINGS = (
    *("role_arn", "web_identity_token_file", "credential_process", "login_session"),
    *("sso_role_name", "sso_account_id"),
)
_EXPORT_REMEDY = 'Run `eval "$(aws configure export-credentials --format env)"` first.'


class Profile:
    """The selected profile, merged from the config file and the credentials file."""

    def __init__(self) -> None:
        env = os.environ
        names = set(filter(None, map(env.get, ("AWS_PROFILE", "AWS_DEFAULT_PROFILE"))))
        if len(names) > 1:
            raise LaunchError("AWS_PROFILE and AWS_DEFAULT_PROFILE differ. Unset one of them.")
        self.name = names.pop() if names else "default"
        self._sections = _read_sections(env.get("AWS_CONFIG_FILE") or "~/.aws/config")
        keys = _read_sections(env.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
        self.settings = {
            **self._sections.get("default" if self.name == "default" else "", {}),
            **self._sections.get(f"profile {self.name}", {}),
            **keys.get(self.name, {}),
        }

    def get(self, setting: str) -> str:
        """Return a setting from its environment variable, or else from the profile."""
        return os.environ.get(f"AWS_{setting.upper()}") or self.settings.get(setting, "")

    def service_endpoint(self, service: str) -> str:
        """Return the endpoint that the profile's `services` section gives a service, or ""."""
        if not (name := self.settings.get("services")):
            return ""
        if (section := self._sections.get(f"services {name}")) is None:
            raise LaunchError(
                f"The AWS profile {self.name} sets services = {name}, but the config file has no "
                f"[services {name}]. Add it."
            )
        lines = (line.partition("=") for line in section.get(service, "").splitlines())
        return next((url.strip() for key, _, url in lines if key.strip() == "endpoint_url"), "")


def store_config() -> dict[str, str]:
    profile, env = Profile(), os.environ
    config = _endpoints(profile) | _identity(profile)
    if not (env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")):
        config["region"] = profile.get("region")
    return {key: value for key, value in config.items() if value}


def _endpoints(profile: Profile) -> dict[str, str]:
    env, config = os.environ, {}
    variable = next(
        filter(env.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")), ""
    )
    if not _is_true(profile.get("ignore_configured_endpoint_urls")):
        if not variable:
            config["endpoint"] = profile.service_endpoint("s3") or profile.get("endpoint_url")
        if not env.get("AWS_ENDPOINT_URL_STS"):
            config["sts_endpoint"] = profile.service_endpoint("sts")
    elif variable:
        raise LaunchError(
            f"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS cannot be applied to {variable}. Unset either."
        )
    if _is_true(profile.get("use_fips_endpoint")) and not (variable or config.get("endpoint")):
        raise LaunchError(
            "AWS_USE_FIPS_ENDPOINT (use_fips_endpoint in a profile) cannot be applied. "
            "Set AWS_ENDPOINT_URL_S3 to the FIPS endpoint."
        )
    if not env.get("AWS_METADATA_ENDPOINT"):
        config["metadata_endpoint"] = profile.get("ec2_metadata_service_endpoint").rstrip("/")
    return config


def _identity(profile: Profile) -> dict[str, str]:
    env, settings = os.environ, profile.settings
    if env.get("AWS_ACCESS_KEY_ID") or _is_true(env.get("AWS_SKIP_SIGNATURE", "")):
        return {}
    if env.get("AWS_WEB_IDENTITY_TOKEN_FILE") and not any(map(settings.get, _ROLE_SETTINGS)):
        if not env.get("AWS_ROLE_ARN"):
            raise LaunchError("AWS_WEB_IDENTITY_TOKEN_FILE needs AWS_ROLE_ARN. Set that too.")
        return {}
    if setting := next(filter(settings.get, (*_ROLE_SETTINGS, *_LOGIN_SETTINGS)), None):
        raise LaunchError(
            f"The AWS profile {profile.name} uses {setting}, which is not supported. "
            f"{_EXPORT_REMEDY}"
        )
    if keys := {key: value for key in _KEYS if (value := settings.get(f"aws_{key}"))}:
        return keys
    is_container = any(env.get(f"AWS_CONTAINER_CREDENTIALS_{x}_URI") for x in ("FULL", "RELATIVE"))
    if profile.name != "default" and not (settings and is_container):
        raise LaunchError(
            f"The AWS profile {profile.name} has no static access keys. {_EXPORT_REMEDY}"
        )
    if not is_container and _is_true(env.get("AWS_EC2_METADATA_DISABLED", "")):
        raise LaunchError(
            "There are no AWS credentials, and AWS_EC2_METADATA_DISABLED forbids the machine's "
            "role. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    if is_container and not env.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"):
        # obstore uses the full URI only together with a token file.
        token = env.get("AWS_CONTAINER_AUTHORIZATION_TOKEN", "")
        return {"container_authorization_token_file": _file_in_memory(token)}
    return {}


def _is_true(value: str) -> bool:
    return value.lower() in ("1", "true", "on", "yes", "y")


@cache
def _file_in_memory(content: str) -> str:
    """Return the path of a file that lasts as long as this process, and is never on a disk."""
    descriptor = create_memory_file("container-token")
    os.write(descriptor, content.encode())
    return f"/proc/self/fd/{descriptor}"


def _read_sections(file: str) -> dict[str, dict[str, str]]:
    if not os.path.isfile(path := os.path.expanduser(os.path.expandvars(file))):
        return {}
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(read_text(Path(path)))
    except configparser.Error:  # its message quotes the line, which may hold a key
        raise LaunchError(f"{path} is not a valid AWS profile file. Correct it.") from None
    # A name with a space in it is quoted.
    return {
        " ".join(word.strip("'\"") for word in title.split()): dict(parser[title])
        for title in parser.sections()
    }
