import pytest
import torch
from torch.nn.functional import cross_entropy

from lexp.ops import head
from lexp.ops.head import ChunkedHead, LogitRule


@pytest.mark.parametrize("chunk", [1, 5, 100])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.3, None), (2.0, 1.5)])
def test_equals_autograd_through_full_logits(chunk, scale, cap):
    torch.manual_seed(0)
    layer, hidden, targets = torch.nn.Linear(8, 30), torch.randn(13, 8, requires_grad=True), torch.randint(30, (13,))
    logits = layer(hidden) * scale
    expected = cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, targets, reduction="none")

    total, per_token = ChunkedHead(layer, LogitRule(scale, cap), chunk, torch.float32).loss(hidden, targets)

    inputs = (hidden, layer.weight, layer.bias)
    torch.testing.assert_close(per_token, expected.detach())
    torch.testing.assert_close(torch.autograd.grad(total / 7, inputs), torch.autograd.grad(expected.sum() / 7, inputs))


def test_huge_logits_do_not_overflow():
    layer, hidden, targets = torch.nn.Linear(4, 9), torch.full((3, 4), 1e4), torch.tensor([0, 4, 8])
    _, per_token = ChunkedHead(layer, LogitRule(), 2, torch.float32).loss(hidden, targets)
    torch.testing.assert_close(per_token, cross_entropy(layer(hidden), targets, reduction="none"))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("scale", "size"), [(1.0, 1.0), (0.3, 1.0), (1.0, 1e3)])
def test_a_frozen_head_in_tiles_equals_full_logits(monkeypatch, bias, scale, size):
    monkeypatch.setattr(head, "_TILE_ELEMENTS", 1)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 700, bias).requires_grad_(False), (size * torch.randn(6, 8)).requires_grad_()
    targets = torch.tensor([0, 255, 256, 511, 512, 699])  # At the tiles' edges.
    expected = cross_entropy(layer(hidden) * scale, targets, reduction="none")

    total, per_token = ChunkedHead(layer, LogitRule(scale), None, torch.float32).loss(hidden, targets)

    torch.testing.assert_close(per_token, expected.detach())
    torch.testing.assert_close(torch.autograd.grad(total, hidden), torch.autograd.grad(expected.sum(), hidden))
