"""Build a model on rank zero's host, shard it over the ranks, and refill it for export."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lexp.compat.torch import own_buffers, own_parameters
from lexp.devices.precision import Placement
from lexp.models.quantize import is_4bit, quantise_weight
from lexp.models.structure import find_blocks, find_transformer
from lexp.ops.fast_path import FastPath, fast_forward
from lexp.ops.forward import Forward
from lexp.parallel.collectives import broadcast_result


class FullModel:
    """The unsharded model, or None on other ranks. It is built as on one device, so every layout starts alike."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def check_fast_path(self, placement: Placement, longest: int) -> tuple[FastPath, list[str]]:
        def check_on_host() -> tuple[FastPath, list[str]]:
            plain = Forward(self._model, replace(placement, device=torch.device("cpu")))
            fast, fallbacks = fast_forward(plain, longest, trains_on=placement.device)
            return FastPath.of(fast), fallbacks

        return broadcast_result(check_on_host)

    def broadcast_and_shard(
        self, skeleton: nn.Module, device: torch.device, keep: Callable[[str, Tensor], Tensor | None]
    ) -> Iterator[nn.Module]:
        """Fill a meta model from rank zero. Each block is yielded once filled, to be sharded before the next arrives.

        `keep` returns this rank's part of a named weight. Rank zero frees each weight once it is sent.
        """
        self._broadcast_buffers(skeleton, device)
        metadata = broadcast_result(lambda: {name: (p.shape, p.dtype) for name, p in self._model.named_parameters()})
        names = {parameter: name for name, parameter in skeleton.named_parameters()}
        owners, source_owners = _owners(skeleton), _owners(self._model or nn.Module())
        for unit in (*find_blocks(skeleton), skeleton):
            for empty in [parameter for parameter in unit.parameters() if parameter in names]:
                name = names.pop(empty)
                if self._model is None:
                    weight = torch.empty(metadata[name][0], dtype=metadata[name][1], device=device)
                else:
                    weight = self._release(name, source_owners).to(device).contiguous()
                dist.broadcast(weight, src=0)
                if (kept := keep(name, weight)) is not None:
                    layer = owners[name][0][0]
                    filled = quantise_weight(layer, kept) if is_4bit(empty) else nn.Parameter(kept, empty.requires_grad)
                    _assign(filled, owners[name])
            if unit is not skeleton:
                yield unit

    def with_weights(self, weights: Mapping[str, Tensor]) -> Any:
        """Return the unsharded model with these weights, for saving."""
        owners = _owners(self._model or nn.Module())
        for name, weight in weights.items():
            _assign(nn.Parameter(weight, self._model.get_parameter(name).requires_grad), owners[name])
        return self._model

    def _release(self, name: str, owners: dict[str, list[tuple[nn.Module, str]]]) -> Tensor:
        parameter = self._model.get_parameter(name)
        if ".lora_" in name and not parameter.requires_grad:  # MiCA's B is saved, and only what trains is gathered.
            return torch.clone(parameter.detach())
        _assign(nn.Parameter(parameter.to("meta"), parameter.requires_grad), owners[name])
        weight: Tensor = parameter.detach()
        return weight

    def _broadcast_buffers(self, skeleton: nn.Module, device: torch.device) -> None:
        buffers = broadcast_result(lambda: dict(self._model.named_buffers(remove_duplicate=False)))
        on_device = {buffer: buffer.to(device) for buffer in buffers.values()}
        for name, buffer in buffers.items():
            path, _, own_name = name.rpartition(".")
            own_buffers(skeleton.get_submodule(path))[own_name] = on_device[buffer]
        transformer: Any = find_transformer(skeleton)
        transformer.generation_config = broadcast_result(lambda: self._model.generation_config)


def _owners(model: nn.Module) -> dict[str, list[tuple[nn.Module, str]]]:
    """Map each weight's name to the modules that hold it. A tied one has its first name, and several owners."""
    places: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for own_name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(parameter, []).append((module, own_name))
    return {name: places[parameter] for name, parameter in model.named_parameters()}


def _assign(parameter: nn.Parameter, places: list[tuple[nn.Module, str]]) -> None:
    for module, own_name in places:
        own_parameters(module)[own_name] = parameter
