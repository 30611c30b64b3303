"""Remote pipeline stages and the sampler pool in this process, with their messages pickled."""

import pickle
from collections import deque

from dovetail_engine.builder import load_engine
from dovetail_engine.executor.pipeline import run_stage
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.sampling.host.plugins import Plugins
from dovetail_engine.sampling.host.sampler import HostSampler
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.worker.handlers import run_command
from dovetail_engine.worker.loading import ModelSource, load_shard, start_worker
from tests.engine.driving import PLAIN


def pickled(value):
    return pickle.loads(pickle.dumps(value))


class LocalStages:
    """A step is run only when it is asked for, so later steps overtake it in the first stage."""

    def __init__(self, checkpoint, options):
        loaded = [self.load(checkpoint, options, stage) for stage in range(1, options.stages)]
        self._shards, self._capacities = zip(*loaded, strict=True)
        self.workers = []
        self.most_in_flight = 0
        self._sent = deque()

    def load(self, checkpoint, options, stage):
        return load_shard(ModelSource.open(checkpoint, options), options, stage, None)

    def capacities(self):
        return list(self._capacities)

    def start(self, capacity):
        self.workers = [start_worker(shard, capacity) for shard in self._shards]

    def send(self, tensors):
        self._sent.append(pickle.dumps(tensors))
        self.most_in_flight = max(self.most_in_flight, len(self._sent))

    def receive(self):
        sent, timings = self._sent.popleft(), []
        for worker in self.workers:
            outcome, timing = run_stage(worker, pickle.loads(sent))
            sent = pickle.dumps(outcome)
            timings.append(timing)
        return pickle.loads(sent), timings

    def control(self, command):
        return [pickled(run_command(pickled(command), worker)) for worker in self.workers]


class LocalPool:
    """It reads each row from the staging buffer only when asked, and answers last row first."""

    ready = True

    def __init__(self, plugins):
        self._sampler = HostSampler(Plugins(plugins), 1, "pool")

    def start(self, staging, wait):
        self._staging = staging

    def sample(self, rows, wanted):
        for row, metadata in reversed(pickled(rows).items()):
            if wanted(row):
                yield row, *self._sampler.sample(self._staging.logits[row : row + 1], [metadata])


def staged_engine(folder, pool=None, **settings):
    """An engine of any number of stages, and the remote ones if there are any."""
    checkpoint, options = Checkpoint(str(folder)), EngineOptions(**PLAIN | settings)
    remote = LocalStages(checkpoint, options) if options.stages > 1 else None
    metrics = EngineMetrics(stages=options.stages)
    return load_engine(checkpoint, options, metrics, pool, remote), remote
