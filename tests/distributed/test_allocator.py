import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_mg.distributed.allocator import no_expandable_segments
from nemo_rl_mg.weight_sync.sender import Sender

OTHERS = "max_split_size_mb:64,roundup_power2_divisions:[256:1,>:2]"
read_settings = torch._C._accelerator_getAllocatorSettings


@pytest.fixture
def set_settings():
    before = read_settings()
    yield torch._C._accelerator_setAllocatorSettings
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")  # a text without it would leave it on
    torch._C._accelerator_setAllocatorSettings(before)


class Allocations(TorchDispatchMode):
    """The allocator's settings at each `new_empty`."""

    def __init__(self):
        super().__init__()
        self.settings = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten.new_empty.default:
            self.settings.append(read_settings())
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("option", ["expandable_segments:True", "expandable_segments : True"])
def test_only_the_buckets_are_allocated_without_expandable_segments(set_settings, option):
    users = f"{option},{OTHERS}"
    set_settings(users)
    during_export = []

    def weights():
        for name in "abc":
            during_export.append(read_settings())
            yield name, torch.ones(100)

    sender = Sender(weights, torch.device("cpu"), 512)
    sender.begin()
    with Allocations() as allocations:
        while sender.send_next():
            pass
    assert allocations.settings == [f"expandable_segments:False,{OTHERS}"] * 2
    assert during_export == [users] * 3


@pytest.mark.parametrize("users", ["", OTHERS, "expandable_segments:False", "expandable_segments:True"])
def test_the_users_settings_are_back_after_an_allocation_fails(set_settings, users):
    set_settings(users)
    with pytest.raises(torch.OutOfMemoryError), no_expandable_segments():
        raise torch.OutOfMemoryError
    assert read_settings() == users
