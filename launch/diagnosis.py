"""`doctor`: whether a launch would work here, or on a cluster."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys

from leafgrid.cluster import health
from leafgrid.cluster.health import Check
from leafgrid.errors import UserError
from leafgrid.launch import remote
from leafgrid.launch.files import Location
from leafgrid.storage import Folder
from leafgrid.trainer import tracking

_LOGIN_SECONDS = 30
_STAYS_OFFLINE = "so runs are kept offline until `leafgrid sync`"


def doctor(address: str | None = None, data: Location | None = None, out: Location | None = None) -> list[Check]:
    """Checks each node at `address`, or this machine. What is wrong does not raise: see each check's `ok`."""
    places = {name: Folder.at(place).url for name, place in (("data", data), ("out", out)) if place is not None}
    if address and address.startswith("http"):
        return _as_job(address, [f"--{name}={url}" for name, url in places.items()])
    return [*health.check(address, places.get("data"), places.get("out")), _wandb()]


def _as_job(address: str, flags: list[str]) -> list[Check]:
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            remote.ask(address, ["doctor", "--address=auto", "--json", *flags])
    except UserError as error:
        return [Check("cluster", address, False, str(error))]
    lines = printed.getvalue().strip().splitlines() or ["it printed nothing"]
    if answer := next((line for line in lines if line.startswith('[{"name"')), None):
        return [Check(**fields) for fields in json.loads(answer)]
    return [Check("cluster", address, False, f"The head cannot run leafgrid: {lines[-1]}")]


def _wandb() -> Check:
    """Only the launching machine talks to W&B. Its client retries for minutes, so it is asked in a process."""
    if not tracking.installed():
        return Check("W&B", socket.gethostname(), True, "not installed, so runs are not tracked")
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            ok, detail = json.loads(process.communicate(timeout=_LOGIN_SECONDS)[0].splitlines()[-1])
        except subprocess.TimeoutExpired:
            ok, detail = True, f"no answer within {_LOGIN_SECONDS} s, {_STAYS_OFFLINE}"
            os.killpg(process.pid, signal.SIGKILL)
    return Check("W&B", socket.gethostname(), ok, detail)


def _log_in() -> tuple[bool, str]:
    """Never with the client's own words, which may quote the key."""
    from leafgrid.trainer.tracking_media import public
    from leafgrid.trainer.tracking_upload import answers

    wandb = tracking.client()
    try:
        settings = wandb.setup().settings
        if settings.mode != "online":
            return True, f"its mode is set to {settings.mode}"
        if not wandb.login(prompt=False, verify=False):
            return True, f"not logged in, {_STAYS_OFFLINE}"
        if not answers(settings.base_url):
            return True, f"{public(settings.base_url)} does not answer, {_STAYS_OFFLINE}"
        wandb.teardown()  # Or it takes the login above for a verified one.
        wandb.login(prompt=False, verify=True)
    except Exception as error:
        return False, f"The key or a setting was refused ({type(error).__name__}). Run `wandb login --relogin`."
    return True, f"logged in to {public(settings.base_url)}"


if __name__ == "__main__":
    print(json.dumps(_log_in()), flush=True)
