"""Files and folders behind an fsspec URL, where each request is slow: list once, and read in ranges."""

import re
import threading
from collections import OrderedDict
from typing import Any

from shardbook.errors import CheckpointError, DamagedCheckpointError, printable
from shardbook.storage.base import File, Location
from shardbook.storage.opened import note_file
from shardbook.storage.sink import Sink
from shardbook.storage.threads import Background
from shardbook.storage.upload import MultipartSink, SpooledSink, requesting

_PAGE_BYTES = 64 << 10
_REQUEST_BYTES = 4 << 20
_MOST_PAGES = 256
#: What the stores call the version of an object.
_STAMPS = ("etag", "lastmodified", "last_modified", "mtime", "created", "blob_id")

#: The pages that small reads fetched last, of all files. fsspec's caches have one block size and a bound for each file.
#: Reading 4,000 small tensors takes 26 requests here, and 1,061 with its BlockCache of 64 KiB blocks. With 4 MiB blocks
#: that cache fetches 64 MiB for slices that cost 2 MiB here, and with either it holds all of a Zarr save in memory.
_pages: OrderedDict[tuple[object, int], bytes] = OrderedDict()
_pages_lock = threading.Lock()


class RemoteFile(File):
    """An object. A large read is several requests at once; small ones share pages, and read ahead when in sequence."""

    block_bytes = 4 * _REQUEST_BYTES

    def __init__(self, system: Any, path: str, label: str, size: int) -> None:
        super().__init__(label, size)
        self._system, self._path = system, path
        self._identity = object()
        self._next_page, self._pages_ahead = -1, 1

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if len(buffer) >= _REQUEST_BYTES // 4:
            for start in range(0, len(buffer), self.block_bytes):
                self._read_at_once(offset + start, buffer[start : start + self.block_bytes])
            return
        last = (offset + len(buffer) - 1) // _PAGE_BYTES
        while buffer:
            number, start = divmod(offset, _PAGE_BYTES)
            part = self._page(number, last)[start : start + len(buffer)]
            if not part:
                raise DamagedCheckpointError(f"{self} is cut short: it ends before byte {offset:,}.")
            buffer[: len(part)] = part
            offset, buffer = offset + len(part), buffer[len(part) :]

    def _read_at_once(self, offset: int, buffer: memoryview) -> None:
        starts = range(0, len(buffer), _REQUEST_BYTES)
        requests = [Background(self._fetch, offset + at, min(_REQUEST_BYTES, len(buffer) - at)) for at in starts]
        for start, request in zip(starts, requests, strict=True):
            buffer[start : start + _REQUEST_BYTES] = request.result()

    def _page(self, number: int, last_needed: int) -> bytes:
        """One page, from the cache or a request. While reads are in sequence, each request is twice as long."""
        with _pages_lock:
            if (key := (self._identity, number)) in _pages:
                _pages.move_to_end(key)
                return _pages[key]
        in_sequence = number == self._next_page
        self._pages_ahead = min(2 * self._pages_ahead, _REQUEST_BYTES // _PAGE_BYTES) if in_sequence else 1
        self._next_page = stop = max(last_needed + 1, number + self._pages_ahead)
        data = self._fetch(number * _PAGE_BYTES, min(stop * _PAGE_BYTES, self.size) - number * _PAGE_BYTES)
        with _pages_lock:
            for start in range(0, len(data), _PAGE_BYTES):
                _pages[self._identity, number + start // _PAGE_BYTES] = data[start : start + _PAGE_BYTES]
            while len(_pages) > _MOST_PAGES:
                _pages.popitem(last=False)
        return data[:_PAGE_BYTES]

    def _fetch(self, offset: int, length: int) -> bytes:
        if length <= 0:
            return b""
        with requesting("read", self):
            data: bytes = self._system.cat_file(self._path, start=offset, end=offset + length)
        if len(data) != length:
            raise CheckpointError(
                f"Asked for {length:,} bytes of {self} and got {len(data):,}. "
                "It changed after it was opened, or its server cannot send ranges."
            )
        return data


class RemoteLocation(Location):
    """A URL such as ``s3://bucket/run/iter_0001000``.

    The locations derived from one URL share their listings, so asking about a folder's files costs one request.
    """

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._system, path = _file_system(url)
        self._path: str = path.rstrip("/")
        self._listings: dict[str, dict[str, Any]] = {}
        self._folder: RemoteLocation | None = None  # whose listing describes this location
        self._found: dict[str, Any] = {}

    def _moved(self, url: str, path: str, folder: "RemoteLocation | None") -> "RemoteLocation":
        other = object.__new__(RemoteLocation)
        vars(other).update(vars(self), _url=url, _path=path, _folder=folder, _found={})
        return other

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def parent(self) -> "RemoteLocation":
        if self._folder is not None or "/" not in self._url.partition("://")[2]:
            return self._folder or self
        return self._moved(self._url.rpartition("/")[0], self._path.rpartition("/")[0], None)

    def _child(self, name: str) -> "RemoteLocation":
        location = self
        for part in name.split("/"):
            if part not in ("", "."):
                location = location._moved(f"{location._url}/{part}", f"{location._path}/{part}", location)
        return location

    def _listing(self) -> dict[str, Any]:
        # An empty listing is never kept: that folder may be about to be written.
        if not self._listings.get(self._path):
            entries = self._ask("list", self._system.ls, detail=True) or []
            by_path = {entry["name"].rstrip("/"): dict(entry) for entry in entries}
            by_path.pop(self._path, None)
            self._listings[self._path] = {path.rpartition("/")[2]: entry for path, entry in by_path.items()}
        return self._listings[self._path]

    def _entry(self) -> dict[str, Any]:
        if self._folder is not None:
            return self._folder._listing().get(self.name, {}) if self._folder.is_dir() else {}
        self._found = self._found or dict(self._ask("read", self._system.info) or {})
        return self._found

    def _ask(self, verb: str, method: Any, **options: Any) -> Any:
        with requesting(verb, self):
            self._system.invalidate_cache(self._path)  # fsspec's own listings never expire
            try:
                return method(self._path, **options)
            except FileNotFoundError:
                return None

    def is_file(self) -> bool:
        return self._entry().get("type") == "file"

    def is_dir(self) -> bool:
        return self._entry().get("type") == "directory"

    def names(self) -> list[str]:
        return sorted(self._listing())

    def file(self) -> File:
        if not self.is_file():
            raise DamagedCheckpointError(f"{self} should be a file." if self.is_dir() else f"{self} is missing.")
        if (size := self._entry().get("size")) is None:
            raise CheckpointError(f"The server does not give the size of {self}, so it cannot be read in ranges.")
        note_file(str(self), size, *(each for key, each in self._entry().items() if key.lower() in _STAMPS and each))
        # Kept with the listing, so that each format's look at the first bytes finds them already fetched.
        file: File = self._entry().setdefault("opened", RemoteFile(self._system, self._path, str(self), size))
        return file

    def create(self) -> Sink:
        sink = MultipartSink if hasattr(self._system, "call_s3") else SpooledSink
        return sink(self._system, self._path, str(self), on_finish=self._listings.clear)

    def __str__(self) -> str:
        return _without_password(self._url)


def _without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", url)


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec  # here, so that work on local files does not wait for it

    shown, protocol = printable(_without_password(url)), url.partition("://")[0]
    if "::" in protocol or "::" in url.rpartition("://")[0] or not url.partition("://")[2].strip("/"):
        raise CheckpointError(f"Expected a plain URL such as s3://bucket/folder, found {shown}.")
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = "Run: pip install s3fs" if protocol in ("s3", "s3a") else f"fsspec says: {error}"
        raise CheckpointError(f"{shown} needs a package that is not installed. {remedy}") from error
    except ValueError as error:
        raise CheckpointError(f"fsspec knows no protocol {protocol!r}, so {shown} cannot be reached.") from error
    with requesting("reach", shown):
        system, path = fsspec.core.url_to_fs(url)
    return system, path
