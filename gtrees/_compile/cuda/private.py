"""The private clients on which programs are compiled and captured, one for each GPU.

Their streams are ours alone, so a capture cannot swallow another thread's work.
"""

import threading

from ..._base import internals
from ..._base.types import Device
from . import gate

_lock = threading.Lock()
_devices: dict[Device, Device] = {}
# Destroying a client whose stream has failed is not safe.
_retired: list[Device] = []


def beside(device: Device) -> Device:
    """Returns the private device on the same GPU as one of JAX's."""
    if (known := _devices.get(device)) is not None:
        return known
    ordinal = internals.cuda_ordinal(device)
    assert ordinal is not None
    with gate.between_captures(), _lock:
        if device not in _devices:
            _devices[device] = internals.make_private_cuda_device(ordinal)
        return _devices[device]


def retire(device: Device) -> None:
    """Has `beside` make a new client, as a run on this one has failed. Hold the gate alone."""
    _retired.append(_devices.pop(device))
