"""Compare a forward's losses and gradients with the plain path's, on the loaded model.

They may differ by a few times the rounding noise. That depends on the model, the precision and the kernels, so it is
measured: the plain pass runs again with its embeddings moved by a unit in their last place.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from lexp.data.micro_batch import MicroBatch
from lexp.data.sequences import Side
from lexp.devices.memory import is_out_of_memory
from lexp.models.structure import find_blocks
from lexp.ops.forward import Forward
from lexp.utils.errors import UnsupportedError, one_line

_MAX_NOISE_MULTIPLE = 4
_LENGTHS = 7, 4, 9, 8
_SHARED = 3
"""The tokens that the last two sequences start with alike, as the sides of a pair do."""
_NOISY_PASSES = 2
_BATCHES = 3
"""A fault shows in the same place on every batch. Bad luck, such as a token sent to another expert, does not."""
_MIN_RELATIVE_NOISE = 2**-17
"""An fp32 kernel may add up in another order. At 2**-19, SmolLM2's chunked head was refused at 7.6 times the noise."""
_BLOCKS = 2
"""The blocks share their code, so only the last few have their gradients compared."""
_LOSSES = "losses"

Outcome = dict[str, Tensor]
"""Each token's loss, and a sketch of each compared gradient."""


@dataclass(frozen=True)
class _Reference:
    batch: MicroBatch
    outcomes: list[Outcome]
    """Each quantity is compared with the nearest of these."""
    noise: dict[str, float]


class ParityCheck:
    """Compares candidates with the plain path. The model must be in evaluation mode; its gradients are untouched."""

    def __init__(self, plain: Forward, gradients: bool = True) -> None:
        self._plain, model = plain, plain.model
        blocks = [block for block in find_blocks(model) if any(each.requires_grad for each in block.parameters())]
        blocks = [block for block in blocks if not hasattr(block, "cross_attn")]  # Text alone skips those.
        self._graph_starts_at = blocks[-_BLOCKS] if gradients and len(blocks) > _BLOCKS else None
        skipped = {parameter for block in blocks[:-_BLOCKS] for parameter in block.parameters()}
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._compared = {name: each for name, each in trained.items() if gradients and each not in skipped}
        # 8-bit layers round their inputs about as finely as bf16 does.
        rounding = torch.bfloat16 if getattr(model, "is_loaded_in_8bit", False) else plain.placement.compute_dtype
        self._ulp = max(torch.finfo(rounding).eps, _MIN_RELATIVE_NOISE)
        # A CPU's fp32 softmax sums a large vocabulary with a bias, which a tiled head lacks. Either result is right.
        is_biased = plain.placement.device.type == "cpu" and rounding == torch.float32
        self._unbiased = [replace(plain, loss_dtype=torch.float64)] if is_biased else []
        self._reference = cache(self._measure)

    def why_different(self, candidate: Callable[[], AbstractContextManager[Forward]]) -> str | None:
        """Say how a candidate differs, or return None. `candidate` may change the model, and must change it back."""
        failing: list[str] = []
        for seed in range(_BATCHES):
            self._reference(seed)  # Outside the `try`, since the plain path's own failure is no reason to fall back.
            try:
                ratios = self.noise_ratios(candidate, seed)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                is_known = isinstance(error, UnsupportedError)
                return str(error) if is_known else f"a trial failed with {one_line(error, 120)}"
            if not (failing := [name for name in failing or ratios if not ratios.get(name, 0) <= _MAX_NOISE_MULTIPLE]):
                return None
        what = "losses" if failing[0] == _LOSSES else f"gradient of {failing[0]}"
        return f"a trial's {what} differed from the plain path's by {ratios[failing[0]]:.2g} times the rounding noise"

    def noise_ratios(self, candidate: Callable[[], AbstractContextManager[Forward]], seed: int) -> dict[str, float]:
        """How far the losses and each gradient are from the plain path's, in multiples of their noise."""
        reference = self._reference(seed)
        with candidate() as forward:
            actual = self._outcome(forward, reference.batch)
        distances = [_distances(actual, expected) for expected in reference.outcomes]
        return {name: min(each[name] for each in distances) / noise for name, noise in reference.noise.items()}

    def _measure(self, seed: int) -> _Reference:
        generator = torch.Generator().manual_seed(seed)
        batch = random_batch(self._plain.model, generator)
        outcome = self._outcome(self._plain, batch)
        with self._plain.model.get_input_embeddings().register_forward_hook(partial(self._jitter, generator)):
            distances = [_distances(self._outcome(self._plain, batch), outcome) for _ in range(_NOISY_PASSES)]
        sizes = {name: float(values.norm()) for name, values in outcome.items()}
        # A gradient that is zero but for rounding is judged by the others' size. One that overflows cannot be judged.
        finite = {name: size for name, size in sizes.items() if name == _LOSSES or size < torch.inf}
        typical = sorted(finite.values())[len(finite) // 2]
        floors = {name: self._ulp / 8 * max(size, typical / 8) + 1e-30 for name, size in finite.items()}
        noise = {name: max(floor, *(each[name] for each in distances)) for name, floor in floors.items()}
        return _Reference(batch, [outcome, *(self._outcome(each, batch) for each in self._unbiased)], noise)

    def _jitter(self, generator: torch.Generator, _: nn.Module, __: object, embedded: Tensor) -> Tensor:
        factors = 1 + self._ulp * (torch.rand(embedded.shape, generator=generator) * 2 - 1)
        return (embedded * factors.to(embedded.device)).to(embedded.dtype)

    def _outcome(self, forward: Forward, batch: MicroBatch) -> Outcome:
        with self._recording(), forward.active(), _sketching(self._compared) as sketches:
            losses = forward.losses(batch)
            if self._compared and losses.total.requires_grad:
                (losses.total / len(losses.per_token)).backward(inputs=list(self._compared.values()))
        return {_LOSSES: losses.per_token.float().cpu(), **sketches}

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Enable autograd from the compared blocks on. A whole graph could take more memory than the step does."""

        def start(*_: object) -> None:
            torch.set_grad_enabled(True)

        block = self._graph_starts_at
        with (
            torch.set_grad_enabled(bool(self._compared) and block is None),
            nullcontext() if block is None else block.register_forward_pre_hook(start),
        ):
            yield


def random_batch(model: nn.Module, generator: torch.Generator) -> MicroBatch:
    vocabulary = model.get_input_embeddings().weight.shape[0]  # type: ignore[operator]
    # The upper half of a vocabulary holds its image and audio placeholders.
    examples = [torch.randint(vocabulary // 4, vocabulary // 2, (n,), generator=generator) for n in _LENGTHS]
    examples[-1][:_SHARED] = examples[-2][:_SHARED]
    *alone, first, second = (Side((each.numpy(), torch.ones_like(each, dtype=torch.bool).numpy())) for each in examples)
    return MicroBatch.of_sides([*([side] for side in alone), [first, second]])


def _distances(actual: Outcome, expected: Outcome) -> dict[str, float]:
    return {name: float((actual.get(name, 0) - values).norm()) for name, values in expected.items()}


@contextmanager
def _sketching(parameters: dict[str, nn.Parameter]) -> Iterator[Outcome]:
    """Reduce each gradient to its matmul with a random vector as it arrives, so that only one is in memory."""
    sketches: Outcome = {}

    def sketch(name: str, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            rows = gradient.flatten(1) if gradient.ndim > 1 else gradient.reshape(-1, 1)
            rows = rows.T if rows.shape[1] > len(rows) else rows
            vector = torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(0))
            sketches[name], parameter.grad = (rows @ vector.to(rows)).float().cpu(), None

    with ExitStack() as stack:
        for name, parameter in parameters.items():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(sketch, name)))
            parameter.grad = None
        yield sketches
