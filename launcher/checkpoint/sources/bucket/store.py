"""A prefix in a bucket: its listing, and ranges of its objects."""

import os
import re
from datetime import timedelta
from typing import Any

import msgspec
from obstore import Bytes
from obstore.store import from_url

from launcher.checkpoint.sources.bucket.credentials import client_config, store_config
from launcher.checkpoint.sources.bucket.errors import (
    CREDENTIALS,
    LIBRARY_ERRORS,
    StoreError,
    explained,
    replaced_error,
)
from launcher.checkpoint.sources.retry import Backoff, redact
from server.errors import LaunchError

STALL_SECONDS = 20.0
# The library resumes a broken body where it stopped. It gives up within seconds, so that a wrong
# endpoint is soon named, and a read is then tried afresh.
LIBRARY_RETRIES = 5


class StoredObject(msgspec.Struct, frozen=True):
    size: int
    etag: str


class Listing(msgspec.Struct, frozen=True):
    """Of one folder. Names are from the prefix on, and a folder's ends in a slash."""

    objects: dict[str, StoredObject]
    folders: list[str]


class Store:
    def __init__(self, url: str) -> None:
        self.url = url
        scheme, bucket, self._prefix = re.split("://|/", url + "/", maxsplit=2)
        config: Any = store_config(scheme)
        client: Any = client_config(scheme, config) | {
            "read_timeout": timedelta(seconds=STALL_SECONDS),
            "timeout": timedelta(minutes=10),
        }
        try:
            self._store = from_url(
                f"{scheme}://{bucket}",
                config=config,
                client_options=client,
                retry_config={"max_retries": LIBRARY_RETRIES},
            )
        except LIBRARY_ERRORS as error:
            cause = redact(str(error).partition("\n")[0])
            for name, value in (*os.environ.items(), *config.items()):
                if len(value) > 3 and re.search("(KEY|SECRET|TOKEN)$", name.upper()):
                    cause = cause.replace(value, "********")
            raise LaunchError(
                f"{url} cannot be opened: {cause.rstrip('.')}. Check {CREDENTIALS[scheme]}."
            ) from None

    def list(self, folder: str = "") -> Listing:
        """The library follows the pages. One level only: a training run may lie below."""
        with explained(self.url, is_listing=True):
            found = self._store.list_with_delimiter(self._prefix + folder)
        skip = len(self._prefix)
        objects = {
            each["path"][skip:]: StoredObject(each["size"], each["e_tag"] or "")
            for each in found["objects"]
            if each["path"][skip:] != folder  # a console's mark for the folder itself
        }
        return Listing(objects, [f"{path[skip:]}/" for path in found["common_prefixes"]])

    def read(self, name: str, listed: StoredObject, start: int, stop: int) -> Bytes:
        """In one piece, so that it goes on while another thread holds the GIL."""
        backoff = Backoff()
        while True:
            try:
                return self._read(name, listed, start, stop)
            except StoreError as error:
                if not (error.is_transient and backoff.wait(str(error).partition(". ")[0])):
                    raise

    def _read(self, name: str, listed: StoredObject, start: int, stop: int) -> Bytes:
        url = f"{self.url}/{name}"
        with explained(url, is_listing=False):
            result = self._store.get(
                self._prefix + name,
                options={"range": (start, stop), "if_match": listed.etag or None},
            )
            meta = result.meta  # for a store that ignores the condition
            etag = (meta["e_tag"] or listed.etag).strip('"')
            if meta["size"] != listed.size or (listed.etag and etag != listed.etag.strip('"')):
                raise replaced_error(url)
            content = result.bytes()
        if len(content) != stop - start:
            raise StoreError(f"{url} came short. Check the network.", is_transient=True)
        return content
