"""Finds the installed plugins and gathers what their hooks give."""

from __future__ import annotations

import copy
import functools
import importlib
import warnings
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import pluggy

from clika_core._errors import ClikaError, Status, invalid
from clika_core._plugins import discovery, hooks
from clika_core._plugins.hooks import HOOK_VERSION, Transform
from clika_core._plugins.kernels import Kernel, WeightPacker
from clika_core._plugins.operators import Operator
from clika_core._plugins.partitions import PartitionCompiler
from clika_core._plugins.placement import Backend, Device, Stream
from clika_core._printable import printable

_BUILT_IN = ("cpu", "cuda", "opencl")
_OFFERS: dict[str, type] = {
    "clika_backends": Backend,
    "clika_operators": Operator,
    "clika_kernels": Kernel,
    "clika_weight_packers": WeightPacker,
    "clika_partition_compilers": PartitionCompiler,
    "clika_transforms": Transform,
}


class Registry:
    """A set of plugins. One that fails is reported in `failures`, and the rest keep working."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("clika")
        self._manager.add_hookspecs(hooks)
        #: By hook, the plugins' implementations. It is replaced and never changed, like what is gathered from it.
        self._implementations: dict[str, list[pluggy.HookImpl]] = {hook: [] for hook in _OFFERS}
        self._gathered: dict[tuple[str, ...], list[Any]] = {}
        #: By the identity of something gathered, the name of its plugin.
        self._owners: dict[int, str] = {}
        self._devices: dict[str, Sequence[Device]] = {}
        self._kernels: dict[str, dict[str, list[Kernel]]] = {}
        self._registered_operators: dict[str, Operator] = {}
        self._operators: dict[str, Operator] | None = None
        self.failures: dict[str, str] = {}
        #: By the name of each entry point, what it refers to.
        self.entry_points: dict[str, str] = {}
        self._installed: set[object] = set()

    @property
    def changed_in_process(self) -> bool:
        """Whether the plugins and operators are other than those installed. Such ones have no key for a cache."""
        return bool(self._registered_operators) or self._manager.get_plugins() != self._installed

    def load_entry_points(self) -> None:
        self.entry_points = discovery.entry_points()
        for name, reference in self.entry_points.items():
            try:
                module, _, attribute = reference.partition(":")
                plugin = importlib.import_module(module)
                self.register(attrgetter(attribute)(plugin) if attribute else plugin, name)
            except Exception as error:
                self._report(name, error)
        self._installed = self._manager.get_plugins()

    def register(self, plugin: object, name: str | None = None) -> None:
        version = getattr(plugin, "CLIKA_HOOK_VERSION", HOOK_VERSION)
        if version != HOOK_VERSION:
            message = f"it was written for version {version} of the hook API, and this clika has {HOOK_VERSION}"
            raise ClikaError(Status.FAILED_PRECONDITION, f"plugin {name or plugin!r} cannot be used: {message}")
        if self._manager.is_registered(plugin):
            return
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()
        except (pluggy.PluginValidationError, ValueError) as error:
            if self._manager.is_registered(plugin):
                self.unregister(plugin)
            raise invalid(f"plugin {name or plugin!r} cannot be used: {error}") from error
        self._forget()

    def unregister(self, plugin: object) -> None:
        if not self._manager.is_registered(plugin):
            raise ClikaError(Status.NOT_FOUND, f"plugin {plugin!r} is not registered")
        self.failures.pop(self._manager.get_name(plugin) or "", None)
        self._manager.unregister(plugin)
        self._forget()
        self._devices = {backend: found for backend, found in self._devices.items() if backend in self.backends()}

    def add_operator(self, operator: Operator) -> None:
        self._registered_operators = self._registered_operators | {operator.name: operator}
        self._forget_operators()

    def remove_operator(self, operator: Operator) -> None:
        if operator not in self._registered_operators.values():
            raise ClikaError(Status.NOT_FOUND, f"operator {getattr(operator, 'name', operator)} is not registered")
        self._registered_operators = {name: own for name, own in self._registered_operators.items() if own != operator}
        self._forget_operators()

    def operators(self) -> dict[str, Operator]:
        """The operators that are not built in, by name. Of two with one name, the one registered later counts."""
        if self._operators is None:
            offered = {operator.name: operator for operator in reversed(self._gather("clika_operators"))}
            self._owners.update({id(record.kernel): self._owners[id(record)] for record in offered.values()})
            self._operators = offered | self._registered_operators
        return self._operators

    def snapshot(self) -> Registry:
        """A registry that goes on offering what this one offers now, whatever is registered later."""
        return copy.copy(self)

    def owner(self, offer: Kernel | PartitionCompiler) -> str:
        """The name of the plugin that gave it."""
        return self._owners.get(id(offer), "register_operator")

    def is_built_in(self, offer: Kernel | PartitionCompiler) -> bool:
        """Whether it comes with clika, whose tests check its results, so that a run need not."""
        return self.owner(offer) in _BUILT_IN

    def kernel_name(self, backend: str, kernel: Kernel) -> str:
        """A name that tells it from the operator's other kernels, in any process with the same plugins."""
        return next(name for name, other in self.named_kernels(backend, kernel.operator).items() if other is kernel)

    def named_kernels(self, backend: str, operator: str) -> dict[str, Kernel]:
        counts, named = Counter[str](), {}
        for kernel in self.kernels(backend).get(operator, ()):
            counts[owner := self.owner(kernel)] += 1
            named[f"{owner}/{counts[owner]}"] = kernel
        return named

    def backends(self) -> dict[str, Backend]:
        return {backend.name: backend for backend in self._gather("clika_backends")}

    def kernels(self, backend: str) -> dict[str, list[Kernel]]:
        """By operator, the highest priority first."""
        if backend not in self._kernels:
            table: dict[str, list[Kernel]] = {}
            computes = [record.kernel for record in self.operators().values() if record.kernel and backend == "cpu"]
            for kernel in sorted(self._gather("clika_kernels", backend=backend) + computes, key=lambda k: -k.priority):
                table.setdefault(kernel.operator, []).append(kernel)
            self._kernels[backend] = table
        return self._kernels[backend]

    def packer(self, backend: str, name: str) -> WeightPacker:
        if (packer := self.packers(backend).get(name)) is None:
            raise ClikaError(Status.NOT_FOUND, f"backend {backend!r} has no weight packer {name!r}")
        return packer

    def packers(self, backend: str) -> dict[str, WeightPacker]:
        return {packer.name: packer for packer in self._gather("clika_weight_packers", backend=backend)}

    def compilers(self, backend: str) -> list[PartitionCompiler]:
        return self._gather("clika_partition_compilers", backend=backend)

    def transforms(self) -> list[Transform]:
        return sorted(self._gather("clika_transforms"), key=lambda transform: (-transform.priority, transform.name))

    def devices(self, backend: str) -> Sequence[Device]:
        """The backend's devices, of which there is at least one."""
        backends = self.backends()
        if backend not in backends:
            if backend in self.failures:
                raise ClikaError(Status.UNAVAILABLE, f"plugin {backend!r} failed to load: {self.failures[backend]}")
            failed = "".join(f"; plugin {name!r} failed to load: {why}" for name, why in self.failures.items())
            raise ClikaError(Status.NOT_FOUND, f"no backend {backend!r}; there are {', '.join(backends)}{failed}")
        if backend not in self._devices:
            try:
                found = list(backends[backend].devices())
            except ClikaError:
                raise
            except Exception as error:
                raise ClikaError(Status.UNAVAILABLE, f"backend {backend!r} cannot be used: {error}") from error
            if not found:
                raise ClikaError(Status.UNAVAILABLE, f"backend {backend!r} found no device")
            self._devices[backend] = found
        return self._devices[backend]

    def survey(self) -> tuple[list[Device], dict[str, str]]:
        """The usable devices, and why each other backend or plugin has none."""
        usable: list[Device] = []
        backends, reasons = self.backends(), dict(self.failures)
        for backend in backends:
            try:
                usable += self.devices(backend)
            except ClikaError as error:
                reasons[backend] = error.message
        return usable, reasons

    def resolve(self, where: Any) -> tuple[Device, Stream | None]:
        """The device and stream for a placement, its name, or a stream of a device's own library."""
        if isinstance(where, Stream):
            return where.device, where
        if isinstance(where, Device):
            return where, None
        if not isinstance(where, str):
            for device in self.survey()[0]:
                if device.owns_stream(where):
                    return device, device.stream(where)
            raise invalid(f"expected a device, a stream or a name such as 'cpu' or 'cuda:0', found {where!r}")
        if where == "auto":
            return max(self.survey()[0], key=lambda device: device.auto_priority), None
        backend, colon, index = where.partition(":")
        found = self.devices(backend)
        if colon and not index.isdecimal():
            raise invalid(f"a device is named like '{backend}' or '{backend}:0', not {where!r}")
        if not colon:
            return max(found, key=lambda device: device.auto_priority), None
        for device in found:
            if device.index == int(index):
                return device, None
        raise ClikaError(Status.NOT_FOUND, f"no device {where!r}; there are {', '.join(map(str, found))}")

    def _gather(self, hook: str, **arguments: str) -> list[Any]:
        key = (hook, *arguments.values())
        if key not in self._gathered:
            found: list[Any] = []
            # One implementation at a time, so that a plugin which raises costs only its own share.
            for implementation in reversed(self._implementations[hook]):
                try:
                    offered: Any = implementation.function(*map(arguments.get, implementation.argnames))
                    found += (items := _checked(hook, list(offered or ())))
                    self._owners.update(dict.fromkeys(map(id, items), _name_of(implementation)))
                except Exception as error:
                    self._report(implementation.plugin_name, error)
            self._gathered[key] = found
        return self._gathered[key]

    def _forget(self) -> None:
        self._implementations = {hook: getattr(self._manager.hook, hook).get_hookimpls() for hook in _OFFERS}
        self._gathered, self._owners = {}, {}
        self._forget_operators()

    def _forget_operators(self) -> None:
        self._operators, self._kernels = None, {}

    def _report(self, name: str, error: Exception) -> None:
        self.failures[name] = f"{type(error).__name__}: {error}"
        warnings.warn(printable(f"clika plugin {name!r} failed: {self.failures[name]}"), RuntimeWarning, stacklevel=2)


def _name_of(implementation: pluggy.HookImpl) -> str:
    """pluggy names an object that was registered without a name by its address, which tells a user nothing."""
    name = implementation.plugin_name
    return type(implementation.plugin).__name__ if name.isdecimal() else name


def _checked(hook: str, offered: list[Any]) -> list[Any]:
    for item in offered:
        if not isinstance(item, expected := _OFFERS[hook]):
            raise TypeError(f"{hook} must give {expected.__name__} objects, found {type(item).__name__}")
    return offered


@functools.cache
def installed() -> Registry:
    registry = Registry()
    registry.load_entry_points()
    return registry


def devices() -> list[Device]:
    """The usable devices of all backends. A backend that cannot be used is left out; `clika devices` says why."""
    return installed().survey()[0]


def register_plugin(plugin: object, name: str | None = None) -> None:
    """Add a module or object with hook implementations, as an entry point would, for graphs compiled from now on.

    Such code has no stable key, so `load` then stores no models in the disk cache.
    """
    installed().register(plugin, name)


def unregister_plugin(plugin: object) -> None:
    """Undo `register_plugin`."""
    installed().unregister(plugin)
