"""Reads from a log whether a real GPU could have done something else than the program meant.

- Of two calls that touch the same memory, if one writes it, the first must be ordered before the second: by a stream,
  by an event, or by a wait of the host.
- A graph must not be launched after memory that it uses was freed.
- Pinned memory must not be filled again while an upload may still read it.
- The driver must have refused no call. It knows the rules of capture and of devices.
"""

import collections


class _Clock(collections.Counter):
    """For each stream, how many of its calls are certain to be done."""


def violations(log):
    history = _History()
    for call in log:
        history.add(call)
    return list(dict.fromkeys(history.violations))


class _History:
    def __init__(self):
        self.violations = []
        self._host, self._streams, self._events = _Clock(), collections.defaultdict(_Clock), {}
        #: For each allocation: the latest call of each stream that made each access, with its number on that stream.
        self._uses = collections.defaultdict(dict)
        self._freed = set()

    def add(self, call):
        match call.kind:
            case "refusal":
                self.violations.append(call.name)
            case "record":
                self._events[call.event] = self._advance(call.stream).copy()
            case "follow":
                self._advance(call.stream)
                self._streams[call.stream] |= self._events.get(call.event, _Clock())
            case "wait" | "seen" if call.event:
                self._host |= self._events.get(call.event, _Clock())
            case "wait" if call.stream:
                self._host |= self._advance(call.stream)
            case "wait":
                self._wait_for_device(call.device)
            case "free":  # cudaFree waits for the device.
                self._wait_for_device(call.device)
                self._freed.add(call.accesses[0].allocation)
            case "graph":
                for node in call.nodes:
                    self._work(node._replace(stream=call.stream, checksum=None))
            case "kernel" | "upload" | "download" | "copy" | "fill":
                self._work(call)

    def _wait_for_device(self, device):
        for stream, clock in self._streams.items():
            if stream.device == device:
                self._host |= clock

    def _advance(self, stream):
        clock = self._streams[stream]
        clock |= self._host
        for other, its_clock in self._streams.items():
            takes_turns = stream.is_blocking and other.is_blocking and (stream.is_default or other.is_default)
            if takes_turns and other.device == stream.device:
                clock |= its_clock
        clock[stream] += 1
        return clock

    def _work(self, call):
        clock = self._advance(call.stream)
        for access in call.accesses:
            if access.allocation in self._freed:
                self.violations.append(f"{call.name} uses memory that has been freed")
            uses = self._uses[access.allocation]
            for (stream, earlier), (number, other) in uses.items():
                if earlier.address < access.address + access.size and access.address < earlier.address + earlier.size:
                    if (access.writes or earlier.writes) and clock[stream] < number:
                        self.violations.append(f"{call.name} races with {other.name} on another stream")
                    is_refilled = access.allocation.device is None and _differ(call.checksum, other.checksum)
                    if is_refilled and self._host[stream] < number:
                        self.violations.append("pinned memory is filled again while an upload may still read it")
            uses[call.stream, access] = clock[call.stream], call


def _differ(checksum, other):
    return None not in (checksum, other) and checksum != other
