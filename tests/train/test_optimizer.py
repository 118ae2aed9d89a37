import pytest
import torch

from lexp.train.learning_rates import LearningRates
from lexp.train.optimizer import build_optimizer
from support.specs import resolved


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "adamw_bf16"])
def test_a_first_step_moves_every_weight_by_the_rate(name, dtype):
    weight = torch.nn.Parameter(torch.ones(64, 64, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    build_optimizer(resolved(f"optimizer={name}"), [{"params": [weight], "weight_decay": 0}], lr=0.25).step()
    torch.testing.assert_close(weight, torch.full_like(weight, 0.75))


def test_a_learning_rate_that_is_a_tensor_stays_one():
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))], lr=torch.tensor(0.5), foreach=False)
    rates = LearningRates(resolved("schedule=linear warmup=0 lr=0.5"), 4, groups := optimizer.param_groups)
    for step, expected in enumerate([0.5, 0.375, 0.25]):
        rates.before_step(groups, step)
        assert groups[0]["lr"].item() == rates.after_step(groups, step + 1) == expected
    assert rates.notes == []
