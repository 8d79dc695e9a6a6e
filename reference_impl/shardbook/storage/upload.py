"""Writing to an object store, where a file appears whole when it is closed, or never."""

import contextlib
import errno
import math
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from shardbook.errors import CheckpointError, printable
from shardbook.storage.sink import Sink
from shardbook.storage.threads import Background
from shardbook.text import format_size

PART_BYTES = 8 << 20
_LARGEST_PART_BYTES = 4 << 30  # R2 allows a little under 5 GiB
_MOST_PARTS = 10_000
_ROOM_TO_GROW = 1.25  # the expected size leaves out headers and small files
_PARTS_IN_FLIGHT = 3


@contextlib.contextmanager
def requesting(verb: str, subject: object) -> Iterator[None]:
    """Report a store's failure as ours. Each client library has exceptions of its own, and few are an OSError."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        reason = printable(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
        advice = ""
        if isinstance(error, FileExistsError) or "PreconditionFailed" in str(error.__cause__):
            reason, advice = "another job has just written it", " Choose a new name."
        elif isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            advice = " Check your credentials, and what they allow."
        elif "Connect" in type(error).__name__:
            advice = " Check the network and the endpoint."
        raise CheckpointError(f"Cannot {verb} {subject}: {reason}.{advice}") from error


class MultipartSink(Sink):
    """An S3 upload. Parts may arrive in any order, so one with a reserved header waits for it while the rest go.

    For a 512 MiB file this needs 70 MiB of memory. `SpooledSink` with s3fs needs 1,000 MiB and a copy on the disk, and
    replaces a rival job's object without a word.
    """

    def __init__(self, system: Any, path: str, label: str, on_finish: Callable[[], None]) -> None:
        super().__init__(label)
        self._system, self._on_finish = system, on_finish
        bucket, _, key = path.partition("/")
        self._object = {"Bucket": bucket, "Key": key}
        self._upload: dict[str, str] = {}
        self._unsent = {1: (0, bytearray())}  # by part number: its offset in the file, and its bytes
        self._last = 1
        self._reserved: dict[int, int] = {}
        self._in_flight: deque[Background[dict[str, Any]]] = deque()
        self._sent: list[dict[str, Any]] = []

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._system.call_s3(operation, **self._object, **self._upload, **arguments)

    @cached_property
    def _part_bytes(self) -> int:
        """Fixed at the first write, since Cloudflare R2 refuses parts of different sizes, apart from the last."""
        needed = math.ceil(self.expected_bytes * _ROOM_TO_GROW / _MOST_PARTS)
        return min(max(PART_BYTES, needed), _LARGEST_PART_BYTES)

    def _leave_gap(self, length: int) -> None:
        self._reserved[self.position] = self.position + length
        super()._leave_gap(length)

    def _append(self, data: memoryview) -> None:
        while data:
            offset, part = self._unsent[self._last]
            room = self._part_bytes - len(part)
            if room:
                part += data[:room]
                data = data[room:]
            elif self._last == _MOST_PARTS:
                raise CheckpointError(
                    f"Cannot write {self.label}: it needs more than the {_MOST_PARTS:,} parts that an upload may have, "
                    f"at {format_size(self._part_bytes)} each. Write smaller files, or write to a disk and copy it."
                )
            else:
                self._last += 1
                self._unsent[self._last] = (offset + len(part), bytearray())
                self._send_full_parts()

    def _patch(self, offset: int, data: bytes) -> None:
        for start, part in self._unsent.values():
            begin, end = max(offset, start), min(offset + len(data), start + len(part))
            if begin < end:
                part[begin - start : end - start] = data[begin - offset : end - offset]
        del self._reserved[offset]

    def _send_full_parts(self) -> None:
        for number, (offset, part) in list(self._unsent.items())[:-1]:
            if not any(start < offset + len(part) and stop > offset for start, stop in self._reserved.items()):
                self._send(number)

    def _send(self, number: int) -> None:
        def upload(part: bytearray) -> dict[str, Any]:
            return {"PartNumber": number, "ETag": self._call("upload_part", PartNumber=number, Body=part)["ETag"]}

        with requesting("write", self.label):
            self._upload = self._upload or {"UploadId": self._call("create_multipart_upload")["UploadId"]}
            if len(self._in_flight) == _PARTS_IN_FLIGHT:
                self._sent.append(self._in_flight.popleft().result())
        self._in_flight.append(Background(upload, self._unsent.pop(number)[1]))

    def _finish(self) -> None:
        try:
            with requesting("write", self.label):
                if self._last == 1:
                    self._publish("put_object", Body=self._unsent[1][1])
                else:
                    for number in list(self._unsent):
                        self._send(number)
                    parts = [*self._sent, *(request.result() for request in self._in_flight)]
                    parts.sort(key=lambda part: part["PartNumber"])
                    self._publish("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except BaseException:
            self._abandon()
            raise
        self._on_finish()

    def _publish(self, operation: str, **arguments: Any) -> None:
        """Make the object appear, unless a rival job's is there: their files must never be mixed with ours."""
        try:
            self._call(operation, IfNoneMatch="*", **arguments)
        except OSError as error:
            if error.errno != errno.ENOSYS:  # what a server says if it cannot check that
                raise
            self._call(operation, **arguments)

    def _abandon(self) -> None:
        for request in self._in_flight:
            request.wait()
        if self._upload:
            with contextlib.suppress(Exception):  # the failure that brought us here is the one to report
                self._call("abort_multipart_upload")


class SpooledSink(Sink):
    """For other stores: a temporary file, which the store's own client uploads when it is complete."""

    def __init__(self, system: Any, path: str, label: str, on_finish: Callable[[], None]) -> None:
        super().__init__(label)
        self._system, self._path, self._on_finish = system, path, on_finish
        self._spool = tempfile.NamedTemporaryFile(prefix="shardbook-")  # noqa: SIM115 (closed by _finish or _abandon)

    def _append(self, data: memoryview) -> None:
        self._spool.write(data)

    def _patch(self, offset: int, data: bytes) -> None:
        self._spool.seek(offset)
        self._spool.write(data)
        self._spool.seek(self.position)

    def _finish(self) -> None:
        with self._spool, requesting("write", self.label):
            self._spool.flush()
            self._system.put_file(self._spool.name, self._path)
        self._on_finish()

    def _abandon(self) -> None:
        self._spool.close()
