import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_mg.distributed.allocator import no_expandable_segments
from nemo_rl_mg.resharding.exchange import Exchange
from nemo_rl_mg.resharding.plan import Chain, make_plan
from nemo_rl_mg.resharding.slices import Box, Holdings, Slice, TensorInfo
from nemo_rl_mg.resharding.wire import Wire

OTHERS = "max_split_size_mb:64,roundup_power2_divisions:[256:1,>:2]"
read_settings = torch._C._accelerator_getAllocatorSettings


@pytest.fixture
def set_settings():
    before = read_settings()
    yield torch._C._accelerator_setAllocatorSettings
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")  # a text without it would leave it on
    torch._C._accelerator_setAllocatorSettings(before)


class Allocations(TorchDispatchMode):
    """The allocator's settings at each `empty`."""

    def __init__(self):
        super().__init__()
        self.settings = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten.empty.memory_format:
            self.settings.append(read_settings())
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("option", ["expandable_segments:True", "expandable_segments : True"])
def test_only_the_buckets_are_allocated_without_expandable_segments(set_settings, option):
    users = f"{option},{OTHERS}"
    set_settings(users)
    during_export = []

    def read(name, box):
        during_export.append(read_settings())
        return torch.ones(box.shape)

    slices = [Slice(name, Box.whole([100])) for name in "abc"]
    holdings = Holdings(dict.fromkeys("abc", TensorInfo((100,), torch.float32)), slices)
    (schedule,) = make_plan([holdings], [Chain([0], [[one] for one in slices])], 512).schedules
    exchange = Exchange(schedule, Wire(None, 0, 1, torch.device("cpu")))
    with Allocations() as allocations:
        assert len(list(exchange.run(read))) == 3
    assert allocations.settings == [f"expandable_segments:False,{OTHERS}"] * 2
    assert during_export == [users] * 3


@pytest.mark.parametrize("users", ["", OTHERS, "expandable_segments:False", "expandable_segments:True"])
def test_the_users_settings_are_back_after_an_allocation_fails(set_settings, users):
    set_settings(users)
    with pytest.raises(torch.OutOfMemoryError), no_expandable_segments():
        raise torch.OutOfMemoryError
    assert read_settings() == users
