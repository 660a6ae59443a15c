"""What the stub records."""

from typing import NamedTuple

import attrs


@attrs.define(eq=False)
class Stream:
    device: int
    #: Whether it takes turns with the default stream.
    is_blocking: bool
    is_default: bool = False
    #: While it is being captured: the calls so far, and the thread that began.
    captured: list | None = None
    capturing_thread: int = 0
    is_invalidated: bool = False


@attrs.define(eq=False)
class Allocation:
    address: int
    size: int
    #: None for pinned host memory.
    device: int | None
    storage: object = attrs.field(repr=False)


class Access(NamedTuple):
    """How far a kernel reaches is not known, so its access is the one byte that its pointer names."""

    allocation: Allocation
    address: int
    size: int
    writes: bool


class Call(NamedTuple):
    """`kind` is one of these:

    kernel, upload, download, copy, fill: work that is queued on `stream`
    graph: the launch of `nodes`, which are such calls
    record, follow: `stream` records `event`, or waits for it
    wait: the host waits for `stream`, for `event`, or else for all of `device`
    seen: the host finds that `event` has happened
    allocate, free, capture
    refusal: the call broke the rule that `name` gives
    """

    kind: str
    name: str
    stream: Stream | None = None
    accesses: tuple = ()
    event: int | None = None
    device: int | None = None
    nodes: tuple = ()
    #: Of the pinned memory that an upload reads, when the upload was queued.
    checksum: int | None = None


class Counts(NamedTuple):
    #: What the host launched: kernels, library calls and graphs.
    launches: int
    graph_launches: int
    #: What the GPU would run: kernels and library calls, also those inside graphs.
    kernels: int
    #: Those that the host queued, so none inside graphs.
    copies: int
    #: Of device or pinned memory, from the driver. What a pool of CuPy's serves is not one.
    allocations: int
    waits: int
    captures: int

    @classmethod
    def of(cls, calls):
        kinds = [call.kind for call in calls]
        return cls(
            launches=kinds.count("kernel") + kinds.count("graph"),
            graph_launches=kinds.count("graph"),
            kernels=kinds.count("kernel") + sum(node.kind == "kernel" for call in calls for node in call.nodes),
            copies=sum(map(kinds.count, ("upload", "download", "copy", "fill"))),
            allocations=kinds.count("allocate"),
            waits=kinds.count("wait"),
            captures=kinds.count("capture"),
        )
