"""Later pipeline stages in this process. Messages are pickled, as they are between actors."""

import pickle
from collections import deque

from dovetail_engine.builder import load_engine
from dovetail_engine.executor.pipeline import run_stage
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.worker.loading import ModelSource, load_worker
from tests.engine.driving import PLAIN


class LocalStages:
    """A step is run only when it is asked for, so later steps overtake it in the first stage."""

    def __init__(self, checkpoint, options):
        loaded = [
            load_worker(ModelSource.open(checkpoint, options), options, index, None)
            for index in range(1, options.stages)
        ]
        self.workers, self._capacities = zip(*loaded, strict=True)
        self._sent, self.most_in_flight = deque(), 0

    def capacities(self):
        return list(self._capacities)

    def start(self, capacity):
        for worker in self.workers:
            worker.start(capacity)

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


def staged_engine(folder, **settings):
    """An engine of any number of stages, and the later ones if there are any."""
    checkpoint, options = Checkpoint(str(folder)), EngineOptions(**PLAIN | settings)
    later = LocalStages(checkpoint, options) if options.stages > 1 else None
    metrics = EngineMetrics(stages=options.stages)
    return load_engine(checkpoint, options, metrics, later=later), later
