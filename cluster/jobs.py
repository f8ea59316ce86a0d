"""Running a leafgrid command on a cluster's head through Ray Jobs, so that it outlives whoever started it."""

import logging
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leafgrid.cluster import connect
from leafgrid.errors import UserError


@dataclass(frozen=True)
class Submitted:
    client: Any
    id: str

    def follow(self) -> Iterator[str]:
        """What the command has printed since the last look, until it ends."""
        seen, ended = 0, False
        while not ended:
            time.sleep(0.5)
            ended = self.client.get_job_status(self.id).is_terminal()
            text = self.client.get_job_logs(self.id)
            # Ray's own lines come first, and end with the command.
            before, marker, after = text.partition("Running entrypoint for job")
            text = after.partition("\n")[2] if marker else before if ended else ""
            yield text[seen:]
            seen = len(text)

    def exit_status(self) -> int | None:
        """None while it runs."""
        info = self.client.get_job_info(self.id)
        if not info.status.is_terminal():
            return None
        return int(info.driver_exit_code) if info.driver_exit_code is not None else int(info.status != "SUCCEEDED")


def submit(address: str, arguments: Sequence[str], files: Path | None = None) -> Submitted:
    """`files` becomes the command's working directory. No environment is sent, so no key leaves this machine."""
    connect.check_answers(address)
    connect.import_ray()
    from ray.job_submission import JobSubmissionClient

    logging.disable(logging.INFO)
    try:
        client = JobSubmissionClient(address)
        job = client.submit_job(
            entrypoint=shlex.join(["python", "-P", "-m", "leafgrid.launch", *arguments]),
            runtime_env={"working_dir": str(files)} if files else None,
        )
    except Exception as error:
        raise UserError(
            f"Cannot submit to {address}: {str(error).strip().splitlines()[0]} "
            "If the cluster needs a token, set RAY_AUTH_TOKEN."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
    return Submitted(client, job)
