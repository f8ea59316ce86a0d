"""leafgrid's commands as functions. Each is imported on first use, so that the CLI starts quickly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leafgrid.launch.catalog import models as models
    from leafgrid.launch.demonstration import demo as demo
    from leafgrid.launch.diagnosis import doctor as doctor
    from leafgrid.launch.downloads import weights as weights
    from leafgrid.launch.exporting import export as export
    from leafgrid.launch.inference import eval as eval
    from leafgrid.launch.inference import predict as predict
    from leafgrid.launch.packing import PackOptions as PackOptions
    from leafgrid.launch.packing import inspect as inspect
    from leafgrid.launch.packing import pack as pack
    from leafgrid.launch.packing import unpack as unpack
    from leafgrid.launch.planning import plan_sweep as plan_sweep
    from leafgrid.launch.remote import submit as submit
    from leafgrid.launch.reporting.page import report as report
    from leafgrid.launch.sweeping import logs as logs
    from leafgrid.launch.sweeping import status as status
    from leafgrid.launch.sweeping import stop as stop
    from leafgrid.launch.sweeping import sweep as sweep
    from leafgrid.launch.sweeping import trust as trust
    from leafgrid.launch.templating import template as template
    from leafgrid.launch.tracking import sync as sync
    from leafgrid.launch.training import train as train

_MODULES = {
    "catalog": ("models",),
    "demonstration": ("demo",),
    "diagnosis": ("doctor",),
    "downloads": ("weights",),
    "exporting": ("export",),
    "inference": ("eval", "predict"),
    "packing": ("PackOptions", "inspect", "pack", "unpack"),
    "planning": ("plan_sweep",),
    "remote": ("submit",),
    "reporting.page": ("report",),
    "sweeping": ("logs", "status", "stop", "sweep", "trust"),
    "templating": ("template",),
    "tracking": ("sync",),
    "training": ("train",),
}


def __dir__() -> list[str]:
    return [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
