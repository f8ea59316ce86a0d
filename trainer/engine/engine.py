"""One optimizer step on a DeepSpeed engine, and the training state around it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from leafgrid.config import Config
from leafgrid.shards.loading.sampler import split_evenly
from leafgrid.shards.transforms.pipeline import Batch
from leafgrid.trainer.engine import zero
from leafgrid.trainer.engine.distributed import Group
from leafgrid.trainer.engine.layout import convert_to_channels_last, join_model, join_tensors, view_flat
from leafgrid.trainer.engine.precision import DTYPES, LossScaler, resolve_precision
from leafgrid.trainer.engine.transfer import HostCopy
from leafgrid.trainer.optim import OPTIMIZERS, build_optimizer

Tensors = dict[str, Tensor]
AllReduce = Callable[[Tensor], Tensor]


class Criterion(Protocol):
    """A loss whose terms are each a total and a count. A term's value is their ratio over the global batch."""

    def losses(self, model: nn.Module, outputs: Any, batch: Batch) -> Mapping[str, tuple[Tensor, Tensor]]: ...

    def count_targets(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor] | None:
        """Each term's count, or None if the counts depend on the model's outputs."""

    def has_shared_count(self, model: nn.Module) -> bool:
        """Whether all terms have the same count."""


@dataclass(frozen=True)
class StepOutputs:
    losses: Tensor  # (terms,), over the global batch; zero if the step was skipped
    gradients: list[Tensor]  # empty under ZeRO 1 to 3
    is_finite: Tensor


class Engine:
    """Trains `model`, from the checkpoint `saved` if given. Methods are collective. The caller must close it."""

    def __init__(
        self, model: nn.Module, criterion: Criterion, config: Config, group: Group, saved: Tensors | None = None
    ) -> None:
        self.config, self.group, self.criterion, device = config.train, group, criterion, group.device
        self.model = model.to(device).train()
        self.compute_losses = criterion.losses
        # A plain module beside the engine's: the weights that are evaluated and kept. It holds their average, if any.
        self._evaluated = copy.deepcopy(model).eval().requires_grad_(False)
        if saved:
            model.load_state_dict(select_prefix("model/", saved))
            self._evaluated.load_state_dict(select_prefix(self.evaluated_prefix, saved))
        self._optimizer = build_optimizer(model, config.optim)
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._slots = OPTIMIZERS[config.optim.name].slots
        self.precision = resolve_precision(self.config.precision, device)
        self.scaler = LossScaler(device) if self.precision == "fp16" else None
        self._engine = zero.start(model, self._optimizer, self.config, group, DTYPES[self.precision])

        is_replicated = self.config.zero == 0
        if is_replicated:  # `deepspeed.initialize` rejects channels-last weights, so this has to follow it.
            convert_to_channels_last(model)
            convert_to_channels_last(self._evaluated)
        self._model_state, self._average_state = (
            join_model(each, device, with_parameters=is_replicated) for each in (model, self._evaluated)
        )
        self._partitions = zero.Partitions(self._engine, self._optimizer, self._slots, group)
        states = [tensor for state in self._optimizer.state.values() for tensor in state.values()]
        self._optimizer_state = join_tensors(states if is_replicated else [], device)
        # A graph would keep the value of a Python float, so the optimizer reads a tensor.
        self.learning_rate = torch.zeros((), device=device)
        for parameter_group in self._optimizer.param_groups:
            parameter_group.update(lr=self.learning_rate, capturable=device.type == "cuda")
        self._term_names: list[str] = []
        self._sums = torch.zeros(0, dtype=torch.float64, device=device)
        if saved:
            self._load_optimizer(saved)

    def close(self) -> None:
        self._engine.destroy()

    @property
    def evaluated_prefix(self) -> str:
        """The prefix, in a checkpoint, of the weights that are evaluated."""
        return "average/" if self.config.average else "model/"

    def seed_step(self, step: int) -> None:
        """Makes dropout a function of the seed, `step` and the rank. A replayed graph reads the same generator."""
        seed = int(np.random.SeedSequence((self.config.seed, step, self.group.rank)).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.group.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def step(self, batch: Batch, learning_rate: Tensor, average_weight: Tensor, all_reduce: AllReduce) -> StepOutputs:
        """Trains on this rank's `batch`. A step that is not finite leaves weights, statistics and optimizer unchanged.

        At ZeRO 0 it updates all state in place, reads nothing on the host, and communicates only through
        `all_reduce`, which sums a tensor over the ranks in place.
        """
        self.learning_rate.copy_(learning_rate)
        statistics = self._model_state[0]
        previous_statistics = statistics.clone()
        sums = self._accumulate_gradients(batch, all_reduce)
        gradients = self._get_gradients()
        if self.group.size > 1:
            # Statistics are averaged in every step, so the ranks never drift apart.
            parts = [sums.view(-1), statistics.div_(self.group.size), *map(view_flat, gradients)]
            torch._foreach_copy_(parts, all_reduce(torch.cat(parts)).split([len(part) for part in parts]))
        totals, counts = sums[0], sums[1].clamp(min=1)
        divisor = counts[0] / self.config.batch if self._defers_normalization() else None
        is_finite = self._update_weights(gradients, divisor)
        statistics.copy_(torch.where(is_finite & statistics.isfinite().all(), statistics, previous_statistics))
        if self.config.average:
            self._update_average(average_weight)
        losses = (totals / counts).where(is_finite, 0)
        if not len(self._sums):
            self._sums = self._sums.new_zeros(len(losses) + 1)
        self._sums += torch.cat([losses, is_finite[None]])
        return StepOutputs(losses, gradients, is_finite)

    def pop_sums(self) -> dict[str, float]:
        """Each loss term and `applied`, summed over the steps since the last call. It waits for the device."""
        sums = dict(zip([*self._term_names, "applied"], self._sums.tolist(), strict=True))
        self._sums.zero_()
        return sums

    def get_mutable_state(self) -> dict[str, list[Tensor]]:
        """Every tensor that `step` updates at ZeRO 0, by kind."""
        return {
            "BatchNorm statistics": self._model_state[:1],
            "weights": self._model_state[1:2],
            "buffers": self._model_state[2:],
            "weight average": self._average_state if self.config.average else [],
            "optimizer state": [self._optimizer_state],
            "loss sums": [self._sums],
            "loss scale": list(self._get_scaler_state().values()),
        }

    def evaluated(self) -> nn.Module:
        if not self.config.average:
            with self._partitions.whole_weights():
                self._evaluated.load_state_dict(self.model.state_dict())
        return self._evaluated

    def snapshot(self) -> Callable[[], Tensors]:
        """Starts copying the state to the host, and returns a function that waits for it.

        That gives whole tensors by parameter name, the same at any stage and number of ranks, and only on rank 0.
        """
        copies: list[HostCopy] = []

        def start_copy(prefix: str, tensors: Mapping[str, Tensor]) -> None:
            if self.group.leads:
                copies.append(HostCopy({prefix + name: tensor for name, tensor in tensors.items()}))

        with self._partitions.whole_weights():
            start_copy("model/", self.model.state_dict())
        if self.config.average:
            start_copy("average/", self._evaluated.state_dict())
        start_copy(
            "optimizer/", {"step": next(iter(self._optimizer.state.values()))["step"]} | self._get_scaler_state()
        )
        for slot in self._slots:
            tensors = {name: self._partitions.get(weight, slot) for name, weight in self._trained.items()}
            start_copy(f"optimizer/{slot}/", tensors)
        return lambda: {name: tensor for each in copies for name, tensor in each.wait().items()}

    def needs_counting_pass(self, batch: Batch) -> bool:
        """Whether `step` has to run the forward pass twice to normalize the loss of `batch`."""
        has_counts = self.config.accumulation == 1 or self.criterion.count_targets(self.model, batch) is not None
        return not has_counts and not self._defers_normalization()

    def _defers_normalization(self) -> bool:
        return self.config.accumulation > 1 and self.config.zero == 0 and self.criterion.has_shared_count(self.model)

    def _accumulate_gradients(self, batch: Batch, all_reduce: AllReduce) -> Tensor:
        """Runs the micro-batches forward and backward. Returns this rank's (2, terms) totals and counts."""
        micro_batches = [batch[part] for part in split_evenly(len(batch), self.config.accumulation)]
        counts: Mapping[str, Tensor] = {}
        if len(micro_batches) > 1 and not self._defers_normalization():
            counts = self.criterion.count_targets(self.model, batch) or self._run_counting_pass(micro_batches)
            counts = dict(zip(counts, all_reduce(torch.stack(list(counts.values()))), strict=True))
        # DeepSpeed averages partitioned gradients over the ranks, and each rank's loss is a part of a sum.
        scale: Tensor | int = self.group.size if self.config.zero else self.scaler.scale if self.scaler else 1
        if self.config.zero and self.scaler:
            self._engine.optimizer.override_loss_scale(self.scaler.scale.item())
        sums = []
        for micro_batch in micro_batches:
            terms = self.compute_losses(self.model, self._engine(micro_batch.images), micro_batch)
            self._term_names = list(terms)
            totals, local_counts = (torch.stack(column) for column in zip(*terms.values(), strict=True))
            sums.append(torch.stack([totals.detach(), local_counts.detach()]))
            if self._defers_normalization():
                loss = totals.sum() / self.config.batch  # `step` replaces this divisor by the global count
            elif counts:
                loss = (totals / torch.stack([counts[name] for name in terms]).clamp(min=1)).sum()
            else:
                loss = (totals / all_reduce(local_counts.detach()).clamp(min=1)).sum()
            self._engine.backward(loss * scale, scale_wrt_gas=False)
        return torch.stack(sums).sum(0)

    @torch.no_grad()
    def _run_counting_pass(self, micro_batches: list[Batch]) -> dict[str, Tensor]:
        """The counts, from a forward pass whose effects on the buffers and the generators are undone."""
        buffers, device = [buffer.clone() for buffer in self.model.buffers()], self.group.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            parts = [self.criterion.losses(self.model, self._engine(each.images), each) for each in micro_batches]
        for buffer, previous in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(previous)
        return {name: torch.stack([terms[name][1] for terms in parts]).sum() for name in parts[0]}

    def _get_gradients(self) -> list[Tensor]:
        if self.config.zero:
            return []
        for weight in self._trained.values():
            if weight.grad is None and self.group.size > 1:  # Another rank may have used it.
                weight.grad = torch.zeros_like(weight)
        return [weight.grad for weight in self._trained.values() if weight.grad is not None]

    def _update_weights(self, gradients: list[Tensor], divisor: Tensor | None) -> Tensor:
        """Steps on `gradients / divisor`, unscaled and clipped. Returns whether they were finite."""
        self.group.pulse.beat(1)
        if self.config.zero:
            self._engine.step()
            is_finite = torch.full((), not self._engine.optimizer.overflow, device=self.group.device)
        else:
            # Stage 0 has no guard of its own. A fused optimizer reads these two attributes on the device.
            norm = nn.utils.get_total_norm(gradients, foreach=True)
            is_finite = norm.isfinite()
            if self.scaler:
                divisor = self.scaler.scale if divisor is None else divisor * self.scaler.scale
            if self.config.clip:
                divisor = torch.ones_like(norm) if divisor is None else divisor
                divisor = divisor * ((norm / divisor + 1e-6) / self.config.clip).clamp(min=1)
            vars(self._optimizer).update(found_inf=(~is_finite).float(), grad_scale=divisor)
            self._engine.step()
        if self.scaler:
            self.scaler.update(is_finite)
        return is_finite

    @torch.no_grad()
    def _update_average(self, weight: Tensor) -> None:
        with self._partitions.whole_weights():
            for average, current in zip(self._average_state, self._model_state, strict=True):
                if average.is_floating_point():
                    average.lerp_(current, weight)

    def _get_scaler_state(self) -> Tensors:
        return {f"loss_scaler/{name}": tensor for name, tensor in vars(self.scaler).items()} if self.scaler else {}

    def _load_optimizer(self, saved: Tensors) -> None:
        for state in self._optimizer.state.values():
            state["step"].copy_(saved["optimizer/step"])
        for name, weight in self._trained.items():
            for slot in self._slots:
                self._partitions.set(weight, slot, saved[f"optimizer/{slot}/{name}"].to(self.group.device))
        for name, tensor in self._get_scaler_state().items():  # An earlier attempt may have used another precision.
            tensor.copy_(saved.get(f"optimizer/{name}", tensor))


def select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """The entries of `tensors` whose name starts with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
