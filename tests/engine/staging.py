"""Later pipeline stages in this process. Parcels are pickled, as they are between actors."""

import pickle
from collections import deque

from dovetail_engine.builder import Model, load_engine, load_stage
from dovetail_engine.executor.pipeline import pass_through
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.telemetry.metrics import EngineMetrics
from tests.engine.driving import PLAIN


class LocalStages:
    """A parcel is run only when it is asked for, so later steps overtake it in the first stage."""

    def __init__(self, checkpoint, options):
        loaded = [
            load_stage(Model.open(checkpoint, options), options, index, None)
            for index in range(1, options.stages)
        ]
        self.stages, self._capacities = zip(*loaded, strict=True)
        self._parcels, self.most_in_flight = deque(), 0

    def affordable(self):
        return list(self._capacities)

    def start(self, capacity):
        for stage in self.stages:
            stage.start(capacity)

    def send(self, parcel):
        self._parcels.append(pickle.dumps(parcel))
        self.most_in_flight = max(self.most_in_flight, len(self._parcels))

    def receive(self):
        sent, timings = self._parcels.popleft(), []
        for stage in self.stages:
            outcome, timing = pass_through(stage, pickle.loads(sent))
            sent = pickle.dumps(outcome)
            timings.append(timing)
        return pickle.loads(sent), timings


def staged_engine(folder, **settings):
    """An engine of any number of stages, and the later ones if there are any."""
    checkpoint, options = Checkpoint(str(folder)), EngineOptions(**PLAIN | settings)
    later = LocalStages(checkpoint, options) if options.stages > 1 else None
    metrics = EngineMetrics(stages=options.stages)
    return load_engine(checkpoint, options, metrics, later=later), later
