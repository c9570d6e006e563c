"""The client for one prefix in a bucket. `BucketRepository` lists and reads through it."""

import os
import re
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from obstore import Bytes
from obstore.store import from_url

from launcher.checkpoint.sources.bucket import errors
from launcher.checkpoint.sources.bucket.credentials import client_config, store_config
from launcher.checkpoint.sources.retry import Attempts, Throttle, redact
from server.errors import LaunchError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

STALL_SECONDS = 20.0
# obstore retries each connection on its own, and does not say so. `Store` therefore turns that off,
# except to read a range whose body has broken, which only obstore can resume.
LIBRARY_RETRIES = 5
# These end within seconds, so that a wrong endpoint is reported, or a cached copy used, quickly.
LISTING_RETRIES = 4

T = TypeVar("T")


class StoredObject(msgspec.Struct, frozen=True):
    size: int
    etag: str

    def is_same(self, other: "StoredObject | None") -> bool:
        """Compare two versions. Azure quotes an ETag in a header, but not in a listing."""
        if other is None or other.size != self.size:
            return False
        return other.etag.strip('"') == self.etag.strip('"')


class Listing(msgspec.Struct, frozen=True):
    """One folder's contents. Names are relative to the prefix, and a folder's ends in a slash."""

    objects: dict[str, StoredObject]
    folders: list[str]


def connect(url: str, *, retries: bool = True) -> tuple["ObjectStore", str]:
    """Return a client for the URL's bucket, and the prefix within it."""
    scheme, bucket, prefix = re.split("://|/", url + "/", maxsplit=2)
    config: Any = store_config(scheme)
    client: Any = client_config(scheme, config) | {
        "read_timeout": timedelta(seconds=STALL_SECONDS),
        "timeout": timedelta(minutes=10),
    }
    try:
        store = from_url(
            f"{scheme}://{bucket}",
            config=config,
            client_options=client,
            retry_config={"max_retries": LIBRARY_RETRIES if retries else 0},
        )
    except errors.LIBRARY_ERRORS as error:
        cause = redact(str(error).partition("\n")[0])
        for name, value in (*os.environ.items(), *config.items()):
            if len(value) > 3 and re.search("(KEY|SECRET|TOKEN)$", name.upper()):
                cause = cause.replace(value, "********")
        raise LaunchError(
            f"{url} cannot be opened: {cause.rstrip('.')}. Check {errors.CREDENTIALS[scheme]}."
        ) from None
    return store, prefix


class Store:
    def __init__(self, url: str) -> None:
        self.url = url
        self._store, self._prefix = connect(url, retries=False)
        self._throttle = Throttle()

    @cached_property
    def _resuming_store(self) -> "ObjectStore":
        return connect(self.url)[0]

    def list(self, folder: str = "", *, is_patient: bool = False) -> Listing:
        """List one level only, because a whole training run may lie below it.

        With `is_patient`, wait for a store that is throttling for as long as a read would.
        """
        return self._ask(partial(self._list_once, folder), is_patient=is_patient)

    def stat(self, name: str) -> StoredObject | None:
        """Return an object's size and ETag, or None if there is no such object."""
        return self._ask(partial(self._stat_once, name), is_patient=False)

    def read(self, name: str, listed: StoredObject, start: int, stop: int) -> Bytes:
        """Read a range in one call, so that it continues while another thread holds the GIL."""
        attempts, store = Attempts(self._throttle), self._store
        while True:
            with attempts.turn():
                try:
                    return self._read_once(store, name, listed, start, stop)
                except errors.StoreError as error:
                    if not (error.is_transient and attempts.should_retry(error.summary)):
                        raise
                    store = self._resuming_store if error.is_mid_body else self._store

    def _ask(self, request: Callable[[], T], *, is_patient: bool) -> T:
        attempts = Attempts(self._throttle)
        while True:
            with attempts.turn():
                try:
                    return request()
                except errors.StoreError as error:
                    if attempts.failures >= LISTING_RETRIES and not (is_patient and error.status):
                        attempts.give_up()
                        raise
                    if not (error.is_transient and attempts.should_retry(error.summary)):
                        raise

    def _list_once(self, folder: str) -> Listing:
        with errors.explain_errors(self.url, "list"):
            found = self._store.list_with_delimiter(self._prefix + folder)
        skip = len(self._prefix)
        objects = {
            item["path"][skip:]: StoredObject(item["size"], item["e_tag"] or "")
            for item in found["objects"]
            if item["path"][skip:] != folder  # web consoles create an object for the folder
        }
        return Listing(objects, [f"{path[skip:]}/" for path in found["common_prefixes"]])

    def _stat_once(self, name: str) -> StoredObject | None:
        with errors.explain_errors(f"{self.url}/{name}", "read"):
            try:
                found = self._store.head(self._prefix + name)
            except FileNotFoundError:
                return None
        return StoredObject(found["size"], found["e_tag"] or "")

    def _read_once(
        self, store: "ObjectStore", name: str, listed: StoredObject, start: int, stop: int
    ) -> Bytes:
        url = f"{self.url}/{name}"
        with errors.explain_errors(url, "read"):
            result = store.get(
                self._prefix + name,
                options={"range": (start, stop), "if_match": listed.etag or None},
            )
            meta = result.meta  # checked because a store may ignore `if_match`
            etag = (meta["e_tag"] or listed.etag).strip('"')
            if meta["size"] != listed.size or (listed.etag and etag != listed.etag.strip('"')):
                raise errors.replaced_error(url)
        try:
            with errors.explain_errors(url, "read"):
                content = result.bytes()
        except errors.StoreError as error:
            error.is_mid_body = True
            raise
        if len(content) != stop - start:
            raise errors.StoreError(
                f"{url} arrived incomplete. Check the network.", is_transient=True
            )
        return content
