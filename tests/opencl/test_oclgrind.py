"""A sample of each kernel family under Oclgrind, which sees the races and bad accesses that PoCL hides.

Oclgrind reads its settings as it loads and only prints what it finds, so this file runs itself as a script.
"""

import os
import subprocess
import sys

import attrs
import numpy as np
import pytest
from support.accelerators import check
from support.gpu_cases import SAMPLES

import clika_core as clika

pytestmark = pytest.mark.slow
TILINGS = {"gpu": {}, "small": {"parameter_bytes": 512, "has_float64": False}, "cpu": {"vector_width": 4}}
#: These limits are the simulator's own, so it reports them to clika and refuses a kernel that passes one.
SMALL_DEVICE = {"OCLGRIND_MAX_WGSIZE": "48", "OCLGRIND_LOCAL_MEM_SIZE": "1024", "OCLGRIND_GLOBAL_MEM_SIZE": "1048576"}


def _reports(task):
    environment = os.environ | {"OCLGRIND_DATA_RACES": "1"} | (SMALL_DEVICE if task == "small" else {})
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, __file__, task], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("tiling", TILINGS)
def test_no_kernel_races_or_strays(tiling):
    assert _reports(tiling) == ""


def test_a_race_would_be_reported():
    assert "data race" in _reports("race")


def _main(task):
    found = [device for device in clika.devices() if "Oclgrind" in device.description]
    assert found, "Oclgrind is missing: pip install 'pyopencl[oclgrind]'"
    device = found[0]
    if task == "race":
        text = device.target.prelude(wide=False) + "KERNEL(4) race(GLOBAL int* p, i64 unused) { *p = THREAD; }"
        device.build(text, {"race": 4})[0](1, [device.reserve(4)], np.zeros(1, np.int64))
        return device.synchronize()
    if task == "small":
        assert (device.target.threads, device.target.local_memory, device.target.largest_buffer) == (32, 1024, 1 << 20)
    device.target = attrs.evolve(device.target, **TILINGS[task])
    for case in SAMPLES:
        check(case, device, dynamic=True, sizes=2)


if __name__ == "__main__":
    _main(sys.argv[1])
