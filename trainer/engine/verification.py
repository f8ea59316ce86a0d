"""Comparing two executions of one step from the same state."""

from collections.abc import Mapping

import torch
from torch import Tensor

from leafgrid.trainer.engine.engine import Engine, StepOutputs
from leafgrid.trainer.engine.layout import view_flat

_LEARNING_RATE = "learning rate"
# A relative gap up to this passes on a GPU, where atomic additions change the rounding. A CPU must give the same bits.
_GPU_TOLERANCE = 0.01
_NOISE_FACTOR = 4  # times the gap between two eager steps


class StateBackup:
    """A copy of all that a step of `engine` updates."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._state = {kind: tensors for kind, tensors in engine.get_mutable_state().items() if tensors}
        self._copies = {kind: [tensor.detach().clone() for tensor in tensors] for kind, tensors in self._state.items()}

    @torch.no_grad()
    def restore(self) -> None:
        for kind, tensors in self._state.items():
            torch._foreach_copy_(tensors, self._copies[kind])

    @torch.no_grad()
    def observe(self, outputs: StepOutputs) -> dict[str, Tensor]:
        """Copies of the results of the step since the backup: its `outputs`, and the change of each kind of state."""
        results = {
            _LEARNING_RATE: self._engine.learning_rate.clone(),
            "loss": outputs.losses.clone(),
            "gradients": torch.cat([view_flat(each) for each in outputs.gradients]).where(outputs.is_finite, 0),
        }
        for kind, tensors in self._state.items():
            after, before = (torch.cat([each.flatten() for each in state]) for state in (tensors, self._copies[kind]))
            results[f"update of the {kind}"] = (after.float() - before.float()).nan_to_num_(0, 0, 0)
        return results


def measure_gaps(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """The relative distance of each of two `observe` results. It waits for the device."""
    gaps = [(actual[name] - value).norm() / value.norm().clamp(min=1e-30) for name, value in expected.items()]
    return dict(zip(expected, torch.stack(gaps).tolist(), strict=True))


def find_mismatch(gaps: Mapping[str, float], eager_gaps: Mapping[str, float], device: torch.device) -> str | None:
    """Describes the first of `gaps` that neither rounding nor `eager_gaps`, between two eager steps, explains."""
    for name, gap in gaps.items():
        is_exact = device.type == "cpu" or name == _LEARNING_RATE
        if not gap <= (0 if is_exact else max(_GPU_TOLERANCE, _NOISE_FACTOR * eager_gaps.get(name, 0))):
            return f"a replayed step and an eager one differ in the {name}, by a fraction of {gap:.2g}"
    return None
