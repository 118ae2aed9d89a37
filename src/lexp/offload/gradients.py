"""Gradients leave the device as soon as the backward pass has made them."""

from collections.abc import Iterable

from torch import Tensor

from lexp.offload.link import Arrival, Link


class HostGradients:
    """Micro-batches' gradients are summed on the device, so the host does no arithmetic and the sums are the same."""

    def __init__(self, parameters: Iterable[Tensor], over: Link) -> None:
        self.sums: dict[Tensor, Tensor] = {}
        self._link = over
        self._buffers: dict[Tensor, Tensor] = {}
        self._follower: dict[Tensor, Tensor] = {}
        self._last: Tensor | None = None
        self._coming: dict[Tensor, Arrival] = {}
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(self._park)

    def clear(self) -> None:
        self.sums.clear()
        self._coming.clear()
        self._last = None

    def _park(self, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if self._last is not None:
            self._follower[self._last] = parameter
        self._last = parameter
        if parameter in self.sums:
            gradient += (self._coming.pop(parameter, None) or self._link.to_device(self.sums[parameter]))()
        self.sums[parameter] = self._buffers[parameter] = self._link.to_host(gradient, self._buffers.get(parameter))
        # The last micro-batch showed whose turn is next.
        if (follower := self._follower.get(parameter)) is not None and follower in self.sums:
            self._coming = {follower: self._link.to_device(self.sums[follower])}
