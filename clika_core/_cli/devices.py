"""`clika devices`."""

from clika_core._cli.console import print_json, print_table, working
from clika_core._cli.options import AsJson
from clika_core._plugins.registry import installed


def devices(as_json: AsJson = False) -> None:
    """List the devices, and say why a backend cannot be used and how to fix that."""
    with working("Looking for devices"):
        usable, reasons = installed().survey()
    if as_json:
        found = [{"name": str(device), "description": device.description} for device in usable]
        print_json({"devices": found, "unavailable": reasons})
        return
    rows = [(str(device), "yes", device.description) for device in usable]
    print_table(["device", "usable", "details"], rows + [(name, "no", why) for name, why in reasons.items()])
