"""The life of any tensor-parallel rank but the first: it loads its share, and takes orders."""

import logging
from collections.abc import Callable

from dovetail_engine.control import Command
from dovetail_engine.protocol.errors import ModelError
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.ranks.group import RankGroup
from dovetail_engine.ranks.orders import EndWarmUp
from dovetail_engine.worker.handlers import run_command
from dovetail_engine.worker.loading import (
    ModelSource,
    explaining_out_of_memory,
    load_shard,
    start_worker,
)
from dovetail_engine.worker.worker import Worker

log = logging.getLogger(__name__)


def follow(
    ranks: RankGroup,
    open_source: Callable[[], ModelSource],
    options: EngineOptions,
    stage: int = 0,
    on_start: Callable[[], object] = lambda: None,
) -> None:
    """Return once the group has ended. A failure ends it, and the first rank is told the cause."""
    try:
        shard, _ = load_shard(open_source(), options, stage, None, ranks)
        worker = start_worker(shard, ranks.listen())
        on_start()
        with explaining_out_of_memory():
            _take_orders(ranks, worker)
    except ModelError as error:
        ranks.close(str(error))
    except Exception as error:
        if not ranks.closed:
            log.exception("Rank %d failed.", ranks.rank)
        ranks.close(repr(error))
    finally:
        ranks.close()


def _take_orders(ranks: RankGroup, worker: Worker) -> None:
    while True:
        order = ranks.listen()
        if isinstance(order, Command):
            ranks.tell(run_command(order, worker))
        elif not isinstance(order, EndWarmUp):
            worker.obey(order)
