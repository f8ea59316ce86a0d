import pytest
import torch
from torch.optim import lr_scheduler

from leafgrid.config import OptimConfig
from leafgrid.trainer.optim import SCHEDULES, learning_rate

STEPS, EPOCHS = 50, 9
TORCH = {
    "constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1),
    "exponential": lambda optimizer: lr_scheduler.StepLR(optimizer, STEPS, 0.9),
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 3 * STEPS, 0.1),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS * EPOCHS, 0.01),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0.01, STEPS * EPOCHS),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, STEPS * EPOCHS, final_div_factor=4),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule_follows_torchs(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1, momentum=0.9)
    scheduler = TORCH[name](optimizer)
    tolerance = 0.015 if name == "one-cycle" else 1e-9  # torch ends its phases one step sooner
    for step in range(STEPS * EPOCHS):
        ours = learning_rate(OptimConfig(lr=1, schedule=name), step, STEPS, EPOCHS)
        assert ours == pytest.approx(scheduler.get_last_lr()[0], abs=tolerance)
        optimizer.step()
        scheduler.step()


def test_warm_up_rises_to_the_schedule():
    rates = [learning_rate(OptimConfig(lr=1, warmup=0.5), step, 8, 2) for step in range(6)]
    assert rates == [0.25, 0.5, 0.75, 1, 1, 1]
