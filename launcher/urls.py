"""Validates bucket URLs, for the settings and for paths that arrive in admin requests."""

import re

from server.errors import UsageError


def check_url(path: str) -> None:
    """Refuse a malformed URL. Do not quote one that may hold a secret, since errors are logged."""
    if re.search(r"\?|://[^/]*@", path):
        raise UsageError(
            "A bucket's URL takes no credentials and no query. Give them in the environment, as "
            "AWS_ACCESS_KEY_ID or AZURE_STORAGE_SAS_TOKEN."
        )
    if not re.fullmatch(r"(s3|gs|az)://[\w.-]+(/(?!\.\.?(/|$))[^/]+)*/*", path):
        raise UsageError(
            f"{path!r} is not a bucket's URL. Give s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or "
            "az://CONTAINER/PREFIX; for the hub, owner/model."
        )
