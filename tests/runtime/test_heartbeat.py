import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from lexp.runtime.heartbeat import _native_thread_positions, _report


def test_looking_at_a_ranks_stack_keeps_none_of_its_tensors():
    def step():
        logits = torch.zeros(4)
        with ThreadPoolExecutor(1) as heartbeat:
            positions = heartbeat.submit(_native_thread_positions).result()
            heartbeat.submit(_report, True).result()
        assert step.__code__ in [code for code, _ in positions]
        return weakref.ref(logits)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
