"""Scenarios that need the fused backend. Without a GPU they run in Triton's interpreter."""

import itertools
from unittest import mock

import pytest

import overlap
from overlap import hardware
from overlap.backends import cost
from overlap.backends.cost import Form, Method
from overlap.backends.fused import backend as fused
from overlap.check.stage import OPERATIONS
from overlap.options import TRANSPORTS
from tests.distributed import protocol
from tests.replays import without_replays


def ring_and_fused_understand_each_other(me):
    linked = ["ring", *map(overlap.Fused, TRANSPORTS)]
    me.require("fused")  # Ranks ask that together, as they do under "auto".
    for operation, shift in itertools.product(OPERATIONS, range(len(linked))):
        me.check(operation, (70, 48, 32), linked[(me.rank + shift) % len(linked)])


@without_replays()
def every_form_gives_the_same_result(me):
    """The cost model takes some of them only for large products."""
    methods = [Method(way, form) for way in TRANSPORTS for form in Form]
    methods.remove(Method("copies", Form.WHOLE))
    for method, operation, precision in itertools.product(methods, OPERATIONS, ("bf16", "mxfp8")):
        if (method.form, operation, precision) != (Form.PERSISTENT, "ag", "mxfp8"):
            extra = "gathered" if operation == "ag" else "single"
            axes = {"precision": precision, "form": "dim1", "bias": "bias", "extra": extra}
            trial = me.trial(operation, (70, 48, 64), **axes)
            with mock.patch.object(fused, "method_for", return_value=method):
                trial.verify(trial.caller("fused")(), "")


def auto_prefers_it(me):
    assert overlap.Fused("copies") in me.available()
    protocol.auto_explains_itself(me)


@pytest.mark.gpu
def the_block_scaled_gemm_reads_the_right_scales(me):
    """It is meant for Blackwell. On Hopper, Triton emulates its one instruction."""
    backend, blackwell = overlap.Fused("kernel", "128x128"), hardware.gpu((10, 0), (13, 0))
    for operation in OPERATIONS:
        trial = me.trial(operation, (150, 272, 416), precision="mxe4m3_mxe4m3", data="normal")
        with mock.patch.object(cost, "hardware_of", return_value=blackwell):
            assert trial.explain(backend).kernel == "persistent block-scaled FP8 GEMM"
            trial.verify(trial.caller(backend)(), "")
