"""One strategy for FSDP2, tensor parallel and pipelines, alone or together, on a (pp, dp, tp) mesh."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from lexp.data.batches import Step
from lexp.devices.backend import shard_of
from lexp.models.quantize import store_4bit_as_fp32
from lexp.models.structure import find_head
from lexp.ops.forward import Forward
from lexp.optim import Groups
from lexp.optim.clipping import scale_down
from lexp.parallel.collectives import sum_in_place
from lexp.parallel.context import Item
from lexp.parallel.distributed import RootModule, ShardedStrategy
from lexp.parallel.full_model import FullModel
from lexp.parallel.sharded_state import map_tensors, read
from lexp.parallel.stage import Stage
from lexp.parallel.strategy import require_shape
from lexp.parallel.tensor import TensorParallel
from lexp.runtime.job import Job
from lexp.tasks.base import Loss

_GROUPS = "param_groups"


class MeshStrategy(ShardedStrategy):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        dims, kind = self.dims, self.placement.device.type
        self._mesh = init_device_mesh(kind, (dims.pp, dims.dp, dims.tp), mesh_dim_names=("pp", "dp", "tp"))
        self._is_fsdp = self.in_lockstep = self.spec.strategy.engine == "fsdp"
        self.averaged_over = dims.dp if self._is_fsdp else 1

    def parallelize(self, forward: Forward, full_model: FullModel | None) -> None:
        assert full_model is not None
        model, dims, head = forward.model, self.dims, find_head(forward.model)
        assert head is not None
        self._tp = tp = TensorParallel(forward, self._mesh["tp"]) if dims.tp > 1 else None
        forward = tp.forward if tp else forward
        self._stage = stage = Stage(forward, dims, self._mesh.get_group("pp")) if dims.pp > 1 else None
        on_stage = stage.weights() if stage else set(model.parameters())
        own = {name for name, parameter in model.named_parameters() if parameter in on_stage}
        is_tied = stage and head.weight is model.get_input_embeddings().weight and head.weight.requires_grad

        def keep(name: str, weight: Tensor) -> Tensor | None:
            if name not in own:
                return None
            return tp.shard(name, weight) if tp else weight

        for block in full_model.broadcast_and_shard(model, self.placement.device, keep):
            if self._is_fsdp and not next(block.parameters()).is_meta:
                self._shard(block, is_block=True)
        self.forward = stage.cut(forward) if stage else forward
        self._full_model, self._root = full_model, RootModule(model)
        if self._is_fsdp:
            self._shard(self._root, is_block=False)

        # The last stage's head is a copy of the first's embeddings. It sends its gradient there, and gets the update.
        self._tied: Any = None
        if is_tied and stage is not None and (stage.is_first or stage.is_last):
            self._tied = (model.get_input_embeddings() if stage.is_first else head).weight
        self._tied_copy = self._tied if dims.pp_rank else None
        self._parameters = {name: p for name, p in model.named_parameters() if p is not self._tied_copy}
        if stage is not None:
            from lexp.parallel.pipeline import Pipeline

            self._pipeline = Pipeline(self._root, stage, forward.row_shape)

    def _shard(self, module: nn.Module, is_block: bool) -> None:
        """Apply FSDP. Blocks are gathered in autocast's dtype, and a pipeline keeps them gathered for a whole step."""
        policy = MixedPrecisionPolicy(cast_forward_inputs=False)
        is_packed = store_4bit_as_fp32(module)  # A cast would ruin those.
        # Other adapters stay in fp32, as on one device. On a CPU, MiSS would swap a half-precision weight for a copy.
        is_cast = self.spec.method.trains_base or self.spec.method.uses_lora
        if is_block and self.placement.mixed and is_cast and not is_packed:
            policy = replace(policy, param_dtype=self.placement.compute_dtype, reduce_dtype=torch.float32)
        reshard = is_block and self.spec.strategy.reshard and self.dims.pp == 1
        fully_shard(module, mesh=self._mesh["dp"], mp_policy=policy, reshard_after_forward=reshard)

    def configure_ddp(self) -> None:
        """Do nothing, since `parallelize` has wrapped the model."""

    def run(self, passes: Callable[[], Item]) -> Item:
        found: Item = self._root(passes=passes)
        if not torch.is_grad_enabled():  # With no backward pass, FSDP would keep weights that an update then outdates.
            for module in self._root.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
        return found

    def generating(self) -> AbstractContextManager[None]:
        return self._stage.generating() if self._stage else nullcontext()

    def accumulate(self, step: Step) -> Tensor:
        loss = super().accumulate(step)
        if self._tied is not None:
            self._reduce_tied_gradient()
        gradients = {name: shard_of(p.grad) for name, p in self._parameters.items() if p.grad is not None}
        if self._tp:
            partial = [gradient for name, gradient in gradients.items() if name in self._tp.partial_gradients]
            sum_in_place(partial, self._mesh.get_group("tp"))
        if self.dims.dp > 1 and not self._is_fsdp:
            sum_in_place(gradients.values(), self._mesh.get_group("dp"))
        return loss

    def _run_passes(self, step: Step, objective: Callable[[Loss], Tensor]) -> None:
        if self._stage is None:
            super()._run_passes(step, objective)
        else:
            self._pipeline.run(step.micro_batches, lambda batch: objective(self.task.loss(self.forward, batch)))

    @contextmanager
    def _gradient_sync(self, is_last: bool) -> Iterator[None]:
        if isinstance(self._root, FSDPModule):
            self._root.set_requires_gradient_sync(is_last or self.spec.strategy.shard_gradients)
            self._root.set_reshard_after_backward(is_last or self.spec.strategy.reshard)
        yield

    @torch.no_grad()
    def _reduce_tied_gradient(self) -> None:
        gradient, stages = shard_of(self._tied.grad), self._mesh.get_group("pp")
        if self._tied_copy is None:
            dist.recv(of_head := torch.empty_like(gradient), self.dims.peer_rank(self.dims.pp - 1), stages)
            gradient += of_head
        else:
            dist.send(gradient.contiguous(), self.dims.peer_rank(0), stages)
            self._tied_copy.grad = None

    @torch.no_grad()
    def sync_tied_weights(self) -> None:
        if self._tied_copy is not None:
            dist.recv(shard_of(self._tied_copy), self.dims.peer_rank(0), self._mesh.get_group("pp"))
        elif self._tied is not None:
            dist.send(shard_of(self._tied), self.dims.peer_rank(self.dims.pp - 1), self._mesh.get_group("pp"))

    def parameter_groups(self, groups: Groups) -> Groups:
        """Split each group by device mesh, since a fused update takes one mesh at a time."""
        by_mesh: dict[tuple[int, object], dict[str, Any]] = {}
        for position, group in enumerate(groups):
            for parameter in (parameter for parameter in group["params"] if parameter is not self._tied_copy):
                key = position, getattr(parameter, "device_mesh", None)
                by_mesh.setdefault(key, group | {"params": []})["params"].append(parameter)
        return list(by_mesh.values())

    @torch.no_grad()
    def clip(self, optimizer: Optimizer, limit: float | None) -> None:
        by_copies: dict[int, list[Tensor]] = {}
        for gradient in (p.grad for p in self._parameters.values() if p.grad is not None):
            shards = gradient.device_mesh.size() if isinstance(gradient, DTensor) else 1
            by_copies.setdefault(self.dims.dp * self.dims.tp // shards, []).append(shard_of(gradient))
        squares = torch.zeros((), device=self.root_device)
        for copies, gradients in by_copies.items():
            squares += get_total_norm(gradients).float().square() / copies
        dist.all_reduce(squares)
        self.gradient_norm = math.sqrt(float(squares))
        scale_down([gradient for gradients in by_copies.values() for gradient in gradients], self.gradient_norm, limit)

    def after_update(self, optimizer: Optimizer) -> None:
        optimizer.zero_grad()
        self.sync_tied_weights()

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self._parameters.items() if parameter.requires_grad}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self.trained_weights().items():
            require_shape(name, weights[name], weight.shape)
            shard_of(weight).copy_(shard_of(read(weights[name], like=weight)))
        self.sync_tied_weights()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Key the state by parameter name, so that any other mesh can load it."""
        state = {name: optimizer.state[p] for name, p in self._parameters.items() if p in optimizer.state}
        counters = {p: _counters(group) for group in optimizer.param_groups for p in group["params"]}
        return state | {_GROUPS: {name: counters[p] for name, p in self._parameters.items() if p in counters}}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (saved,) = self.optimizers, checkpoint["optimizer_states"]
        names = {parameter: name for name, parameter in self._parameters.items()}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

        def state_of(parameter: Tensor) -> Any:
            return map_tensors(lambda _, value: read(value, like=parameter), saved[names[parameter]])

        state = {index: state_of(parameter) for index, parameter in enumerate(parameters) if names[parameter] in saved}
        groups = [
            packed | saved.get(_GROUPS, {}).get(names[group["params"][0]], {})
            for packed, group in zip(optimizer.state_dict()["param_groups"], optimizer.param_groups, strict=True)
        ]
        optimizer.load_state_dict({"state": state, "param_groups": groups})

    def model_to_save(self) -> Any:
        weights = self._parameters if self.spec.method.trains_base else self.trained_weights()
        return self._full_model.with_weights(self.gather_state(weights))


def _counters(group: dict[str, Any]) -> dict[str, float]:
    """Return a group's numbers but for `lr`. Some optimizers count their steps there, as schedule-free ones do."""
    return {key: value for key, value in group.items() if type(value) in (int, float) and key != "lr"}
