"""NVRTC compiles the generated source for several architectures, which needs no GPU."""

import functools

import jax
import numpy as np
import pytest
import running
import test_kernel_elements as elements
import test_kernel_schedule as schedules
from checks import sample
from running import ALONE, BLOCK, H100

from gtrees._kernel import Unsupported, nvrtc

NEWEST_DRIVER = 13
# Each has the shared memory that a block may ask for.
CARDS = {75: 65_536, 80: 166_912, 90: 232_448, 120: 101_376}

pytestmark = pytest.mark.skipif(
    not any(map(nvrtc._load, (12, 13))), reason="needs nvidia-cuda-nvrtc or nvidia-cuda-nvrtc-cu12"
)


@functools.cache
def every_operation():
    def function(*arrays):
        results = [elements.exact_results(x.dtype, x, x[::-1]) for x in arrays]
        floats = (x for x in arrays if x.dtype in elements.FLOATS[1:])
        results += [each(x) for x in floats for each in elements.FUNCTIONS]
        joined = [sum(x.astype(y.dtype) for x in jax.tree.leaves(results)[::40]) for y in arrays]
        return sum(x.astype("f4") for x in jax.tree.leaves(results)), [x.argmax() for x in joined]

    with jax.enable_x64(True):
        return running.region_of(function, *(np.zeros(40, each) for each in elements.DTYPES))


@pytest.mark.parametrize("architecture", [75, 90])
def test_every_operation_on_every_type_compiles(architecture):
    source = running.source_of(every_operation(), BLOCK)
    assert source.name.encode() in nvrtc.compile(source.text, architecture, NEWEST_DRIVER)


@pytest.mark.parametrize("architecture", CARDS)
def test_loops_compile_with_each_cards_shared_memory(architecture):
    card = H100._replace(architecture=architecture, shared_bytes=CARDS[architecture])
    leaves = sample(0, 70), sample(1, 70, 70), sample(2, 900, 40)
    whole = running.region_of(
        lambda x, w, t: (schedules.mixing(x, w), schedules.filling(t).sum()), *leaves
    )
    for team in (ALONE, BLOCK):
        source = running.source_of(whole, team, card)
        assert (source.shared_bytes > leaves[2].nbytes) == (architecture in (80, 90))
        assert nvrtc.compile(source.text, architecture, NEWEST_DRIVER).startswith(b"\x7fELF")


def test_what_nvrtc_cannot_do_is_a_reason_and_no_error():
    with pytest.raises(Unsupported, match=r"NVRTC failed: .*undefined"):
        nvrtc.compile("__global__ void f() { g(); }", 90, NEWEST_DRIVER)
    with pytest.raises(Unsupported, match="does not know the architecture sm_11"):
        nvrtc.compile("", 11, NEWEST_DRIVER)
    with pytest.raises(Unsupported, match="NVRTC is missing"):
        nvrtc.compile("", 90, driver=11)
