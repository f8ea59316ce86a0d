"""Running trials with Ray Tune. Each launch is a fresh experiment over the run folders that are not finished."""

import contextlib
import logging
import queue
import time
import uuid
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from leafgrid.cluster.autoscaling import asking_for
from leafgrid.cluster.placement import Placement
from leafgrid.errors import Interrupted, RunError
from leafgrid.startup import collect_garbage_rarely
from leafgrid.trainer import lease, runs
from leafgrid.trainer.runs import Trial

_LOOK_AGAIN_SECONDS = 2
log = logging.getLogger(__name__)

Inbox = queue.SimpleQueue[Trial | None]  # None says that no more will come


def run_trials(inbox: Inbox, placement: Placement, storage: str, *, wait: bool, autoscale: bool) -> None:
    """Returns when each trial is done, failed or stopped; without `wait`, also if another process has it."""
    worker = {"CPU": placement.cores, "GPU": placement.gpus}
    with asking_for(worker, placement.concurrent * placement.most) if autoscale else contextlib.nullcontext():
        # Tune does not count Ray Train's workers, so their trial reserves nothing that they need.
        resources: dict[str, float] = worker if placement.most == 1 else {"memory": 2**20}
        tune.Tuner(
            tune.with_resources(TrialActor, tune.PlacementGroupFactory([resources])),
            param_space={"placement": vars(placement), "storage": storage},
            tune_config=tune.TuneConfig(
                search_alg=_Feed(inbox, placement.concurrent, wait),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=uuid.uuid4().hex,
                storage_path=storage,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


class TrialActor(tune.Trainable):
    """A class, because Tune runs a function in a side thread, whose malloc arena gives freed tensors back."""

    def setup(self, config: dict[str, Any]) -> None:
        collect_garbage_rarely()

    def step(self) -> dict[str, Any]:
        """A trial's own failure goes to its folder and is not raised, so that the actor lives on for the next."""
        trial, placement = Trial.model_validate_json(self.config["trial"]), Placement(**self.config["placement"])
        try:
            with contextlib.suppress(lease.Busy, Interrupted), trial.run.claim(self.config["lease"]) as held:
                if _wanted(trial) and placement.most == 1:
                    from leafgrid.trainer.attempt import train_alone

                    train_alone(trial, held, placement.cores)
                elif _wanted(trial):
                    from leafgrid.cluster.workers import train_on_workers

                    train_on_workers(trial, held, placement, self.config["storage"])
        except Exception as error:
            log.exception("%s did not finish.", trial.name)
            return {"done": True, "setback": runs.describe_error(error)}
        return {"done": True}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True


class _Feed(Searcher):
    """Hands Tune each trial that nobody is training, and again if its attempt ended without a verdict."""

    def __init__(self, inbox: Inbox, concurrent: int, wait: bool) -> None:
        super().__init__(metric="done", mode="max")
        self.inbox, self.concurrent, self.wait = inbox, concurrent, wait
        self.open = True
        self.waiting: dict[str, tuple[Trial, float]] = {}  # by folder: the trial, and when to look at it next
        self.live: dict[str, tuple[Trial, str]] = {}  # by Tune's id: the trial, and the lease that it will hold
        self.setbacks: dict[str, runs.Setbacks] = {}

    def suggest(self, trial_id: str) -> Any:
        while self.open and not self.inbox.empty():
            if trial := self.inbox.get():
                self.waiting[trial.folder] = trial, 0
            else:
                self.open = False
        for trial, due in list(self.waiting.values()) if len(self.live) < self.concurrent else ():
            if due > time.monotonic():
                continue
            self.waiting[trial.folder] = trial, time.monotonic() + _LOOK_AGAIN_SECONDS
            with contextlib.suppress(Exception):  # The store is away; the trial is looked at again.
                if not _wanted(trial):
                    del self.waiting[trial.folder]
                elif not lease.holders(trial.run.folder):
                    self.live[trial_id] = self.waiting.pop(trial.folder)[0], (held := lease.new_name())
                    return {"trial": trial.model_dump_json(), "lease": held}
                elif not self.wait and trial.folder not in self.setbacks:
                    del self.waiting[trial.folder]
        return None if self.open or self.waiting or self.live else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        (trial, held), pause = self.live.pop(trial_id), 0.0
        with contextlib.suppress(Exception):  # A dead actor's lease would keep the next attempt waiting.
            trial.run.folder.remove(held)
        if (
            cause := "Its process died; most often that is a lack of memory."
            if error
            else (result or {}).get("setback")
        ):
            setbacks = self.setbacks.setdefault(trial.folder, runs.Setbacks(trial.run))
            try:
                pause = setbacks.note(cause) if _wanted(trial) else 0
            except RunError as last:
                trial.run.fail(str(last))
        self.waiting = {trial.folder: (trial, time.monotonic() + pause)} | self.waiting

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError  # How a searcher tells Tune that it keeps no state: the run folders do.

    def __getstate__(self) -> dict[str, Any]:
        return {}


def _wanted(trial: Trial) -> bool:
    return not {runs.RESULT, runs.FAILURE} & set(trial.run.folder.names()) and not trial.stop_requested()
