"""From what the user typed to checked trials. Nothing is written to `out` until every check has passed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from leafgrid.cluster import connect, nodes, placement, slurm
from leafgrid.cluster.placement import Node, Placement
from leafgrid.config import Config
from leafgrid.errors import UserError
from leafgrid.launch.console import say
from leafgrid.launch.files import Location
from leafgrid.launch.packing import PackOptions, is_packed, open_data
from leafgrid.shards.packed import PackedSet
from leafgrid.shards.view import Samples
from leafgrid.storage import Folder
from leafgrid.trainer import plugins, preflight, runs
from leafgrid.trainer.runs import Origin, Record, Trial

CLUSTER_CHECKED = "The cluster passed its checks"


@dataclass(frozen=True)
class Ground:
    """The data, the code and the hardware that a launch stands on."""

    packed: PackedSet
    origin: Origin
    plugin: str | None  # its source, read once
    nodes: list[Node]
    address: str | None
    _step_bytes: dict[str, int] = field(default_factory=dict)

    def identity(self, config: Config) -> dict[str, object]:
        plugin = {"plugin": plugins.digest(self.plugin)} if self.plugin is not None else {}
        return runs.identity(config, self.packed.manifest.fingerprint) | plugin

    def place(self, configs: Sequence[Config], trials: int) -> Placement:
        from leafgrid.trainer.estimate import estimate_resident_bytes, step_bytes

        # Attention and the like change the need little, and tracing a model takes a moment.
        kinds = {
            f"{each.model.name} {each.model.blocks} {each.model.growth} {each.data.size} {each.train.batch}": each
            for each in configs
        }
        for kind, config in kinds.items():
            if kind not in self._step_bytes:
                self._step_bytes[kind] = step_bytes(config) if trials > 1 else 0
        trial_bytes = max(self._step_bytes[kind] for kind in kinds)
        if gpu_memories := [node.memory for node in self.nodes if node.gpus]:
            # A graph keeps a step's memory to itself, and the eager step that verifies it needs as much again.
            trial_bytes *= 1 if all(each.train.cuda_graph == "none" for each in configs) else 2
            trial_bytes += max(estimate_resident_bytes(each, self.packed, max(gpu_memories)) for each in configs)
        return placement.place(configs, self.nodes, trials, trial_bytes)

    def prepare(self, trial: Trial) -> None:
        manifest, config = self.packed.manifest, trial.config
        record = Record(
            id=runs.new_id(),
            identity=self.identity(config),
            data=self.packed.folder.url,
            classes=list(Samples.of(self.packed, "train", config.task, config.data.fold).classes),
            max_side=manifest.max_side,
            leaky=manifest.leaky,
            synthetic=manifest.synthetic,
            origin=self.origin,
        )
        if self.plugin is not None:
            plugins.trust(self.plugin)
        trial.prepare(record, self.plugin)


def anchored(config: Config) -> Config:
    """With paths that mean the same in any process."""
    if config.model.init:
        config = config.updated({"model.init": Folder.at(config.model.init).url})
    paths = {"plugin": config.plugin, "model.weights": config.model.weights}
    return config.updated({key: str(Path(path).expanduser().resolve()) for key, path in paths.items() if path})


def survey(configs: Sequence[Config], data: Location, out: Folder, options: PackOptions, address: str | None) -> Ground:
    """Makes the cheap checks first, then packs the data if need be, then checks the configs against it."""
    source = Folder.at(data)
    if not source.fs.exists(source.url):
        raise UserError(f"The data {data} does not exist.")
    if source.local and out.local and out.local.is_relative_to(source.local):
        raise UserError(f"--out {out} lies inside the data, which is never written to. Choose another place.")
    if address == slurm.ADDRESS:
        slurm.check_in_job()
    elif address:
        if address.startswith("http"):
            raise UserError(f"{address} is a cluster's dashboard, which takes jobs: use `leafgrid.launch.submit`.")
        connect.check_answers(address)
    if len({config.plugin for config in configs}) > 1:
        raise UserError("A sweep has one plugin. Put all of its blocks in one file, and vary their names.")
    plugin = plugins.read(configs[0].plugin) if configs[0].plugin else None
    plugins.activate(plugin, configs[0].plugin)
    preflight.check_configs(configs)
    machines = [] if address else [placement.this_machine()]
    if machines:
        placement.check_fits(configs, machines)

    packed = open_data(data, options)
    sizes = {(config.task, config.data.size): config for config in configs}.values()
    while needed := max(preflight.side_needed(config, packed) for config in sizes):
        if is_packed(source):
            raise UserError(
                f"data.size={max(config.data.size for config in configs)} would enlarge photos that were shrunk to "
                f"{packed.manifest.max_side} px when {data} was packed. Pack again with --max-side {needed}."
            )
        packed = open_data(data, options := replace(options, max_side=needed))
    preflight.check_data(configs, packed)
    if address:
        with out.marked() as (place, marker):
            machines = _survey_cluster(address, [packed.folder.url, place.path(marker)])
        placement.check_fits(configs, machines)
        say(f"{CLUSTER_CHECKED}, with up to {len(machines)} nodes.")
    return Ground(packed, Origin(source=source.url, options=asdict(options)), plugin, machines, address)


def _survey_cluster(address: str, paths: list[str]) -> list[Node]:
    if address == slurm.ADDRESS:  # Its Ray starts only when there is a trial to run.
        facts = slurm.gather_facts(paths)
        if problems := nodes.problems(facts):
            raise UserError("\n".join(problems))
        return [each.node for each in facts]
    with connect.joined(address):
        facts = nodes.gather_facts(paths)
        if problems := nodes.problems(facts):
            raise UserError("\n".join(problems))
        return nodes.possible_nodes(facts)
