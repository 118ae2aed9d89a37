import pytest
import torch

from lexp.ops.adamw_bf16 import AdamWBf16, round_stochastically_
from support.steps import DEVICES


def descend(kind, dtype, device, steps, gradient, lr):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.ones(600, 300, dtype=dtype, device=device))
    optimizer = kind([weight], lr=lr, weight_decay=0.1)
    for step in range(steps):
        weight.grad = torch.full_like(weight, gradient(step))
        optimizer.step()
    return weight.detach().float(), optimizer.state[weight]


@pytest.mark.parametrize("value", [1.001, -1.001, 3e-20, 0.0, 1.0, -77.7])
def test_rounding_picks_a_neighbour_and_is_exact_on_average(value):
    exact = torch.full((2**16,), value)
    rounded = round_stochastically_(exact.clone(), torch.arange(2**16, dtype=torch.int32))
    assert rounded.equal(rounded.bfloat16().float())
    assert len(rounded.unique()) <= 2
    assert rounded.double().mean().item() == pytest.approx(exact[0].item(), rel=1e-12, abs=0)


@pytest.mark.parametrize("device", DEVICES)
def test_updates_that_plain_bf16_loses_add_up_to_those_of_fp32(device):
    def gradient(step):
        return 1.0 if step < 20 else 2**-4

    exact, exact_state = descend(torch.optim.AdamW, torch.float32, device, 100, gradient, 1e-4)
    plain, plain_state = descend(torch.optim.AdamW, torch.bfloat16, device, 100, gradient, 1e-4)
    ours, state = descend(AdamWBf16, torch.bfloat16, device, 100, gradient, 1e-4)
    assert plain.mean() == 1
    assert (1 - ours.mean()).item() == pytest.approx((1 - exact.mean()).item(), rel=0.01)
    assert {state[name].dtype for name in ("exp_avg", "exp_avg_sq")} == {torch.bfloat16}
    # The second moment decays by less than bf16 resolves.
    own, rounded, true = (each["exp_avg_sq"].float().mean().item() for each in (state, plain_state, exact_state))
    assert own == pytest.approx(true, rel=0.002) != rounded


def test_fp32_weights_follow_torchs_adamw_and_the_global_random_state_is_untouched():
    ours, _ = descend(AdamWBf16, torch.float32, "cpu", 20, lambda step: (-1) ** step + 0.3, 1e-2)
    assert torch.get_rng_state().equal(torch.manual_seed(0).get_state())
    exact, _ = descend(torch.optim.AdamW, torch.float32, "cpu", 20, lambda step: (-1) ** step + 0.3, 1e-2)
    torch.testing.assert_close(ours, exact, atol=2e-3, rtol=0)
