"""Puts an engine together from a checkpoint and an executor."""

import copy
import logging
from dataclasses import replace

from dovetail_engine import machine
from dovetail_engine.cache.capacity import GIB
from dovetail_engine.control import DescribeWorker, WorkerInfo
from dovetail_engine.core.engine import Engine
from dovetail_engine.core.intake import AdapterReader, no_adapters
from dovetail_engine.core.pacing import PrefillPacer
from dovetail_engine.executor.launch import start_executor
from dovetail_engine.executor.pipeline import RemoteStages
from dovetail_engine.executor.rank_processes import start_rank_processes
from dovetail_engine.layers.lora import LoraLimits
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.loader.lora.retry import retry_while_changing
from dovetail_engine.loader.lora.store import AdapterStore
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.options import EngineOptions, named_adapters
from dovetail_engine.ranks.group import RankGroup, starting
from dovetail_engine.sampling.host.paths import SamplerPool
from dovetail_engine.spec_decode.step_cost import StepCost
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.worker.loading import ModelSource

log = logging.getLogger(__name__)


def load_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
    remote_stages: RemoteStages | None = None,
    paced: bool = False,
    ranks: RankGroup | None = None,
) -> Engine:
    """Unless it is given `ranks`, it starts any that the options ask for as child processes."""
    adapters = AdapterCatalog(options)
    with starting(ranks):
        source, options = open_model(checkpoint, options)
    if options.tensor_parallel_size > 1 and ranks is None and options.stages == 1:
        ranks = start_rank_processes(checkpoint, options)
    with starting(ranks):
        engine = build_engine(source, options, metrics, pool, remote_stages, paced, ranks)
    try:
        for name in named_adapters(options.lora_modules):
            _check_adapter(engine, adapters, name)
    except RequestError as error:
        raise ModelError(error.message) from None
    return engine


def open_model(checkpoint: Checkpoint, options: EngineOptions) -> tuple[ModelSource, EngineOptions]:
    """The model with its draft model, and the options as they apply to it."""
    if checkpoint.pooling:  # There is no token to draft or to replay.
        caches = options.prefix_cache and not checkpoint.new_model().bidirectional
        options = replace(options, speculation="off", replay_cache_mb=0, prefix_cache=caches)
    draft = None
    if options.draft_model and options.speculation in ("auto", "draft"):
        small = Checkpoint(str(options.draft_model))
        _check_draft(checkpoint, small, options.draft_model)
        draft = ModelSource.open(
            small, replace(options, tensor_parallel_size=1, language_model_only=True)
        )
    return replace(ModelSource.open(checkpoint, options), draft=draft), options


@retry_while_changing
def _check_adapter(engine: Engine, adapters: AdapterCatalog, name: str) -> None:
    if adapter := adapters.find(name):
        engine.intake.read_adapter(adapter)


def _check_draft(checkpoint: Checkpoint, draft: Checkpoint, name: str) -> None:
    """The draft model reads the model's token ids as they are."""
    vocabs = [each.tokenizer.backend.get_vocab() for each in (checkpoint, draft)]
    short, long = sorted(vocabs, key=len)
    if draft.pooling:
        raise ModelError(f"The draft model {name} does not generate text.")
    if (
        short.items() - long.items()
        or draft.config.vocab_size < checkpoint.tokenizer.vocabulary.size
    ):
        raise ModelError(f"The draft model {name} does not have the model's token ids.")


def build_engine(
    source: ModelSource,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
    remote_stages: RemoteStages | None = None,
    paced: bool = False,
    ranks: RankGroup | None = None,
) -> Engine:
    """`paced` bounds each step's prefill by time, for callers who read tokens as they come."""
    if ranks is None:  # Ranks share out the cores as they load.
        options = replace(options, threads=options.threads or machine.available_cores())
    # The step loop needs the layers' names and sizes. It gets a copy that never has weights.
    model = copy.deepcopy(source.model)
    executor = start_executor(source, options, pool, remote_stages, ranks)
    worker_info = executor.control(DescribeWorker())[0]
    _log_choices(worker_info)
    pacer = None
    if paced:
        row_weights = int(model.weights_read(1))
        pacer = PrefillPacer(row_weights, model.head_weights, worker_info.cache_specs)
    read_adapter: AdapterReader = no_adapters
    if options.has_lora:
        expert_rank = worker_info.capacity.expert_lora_rank
        limits = LoraLimits(options.max_loras, options.max_lora_rank, expert_rank)
        tower = source.vision.tower if source.vision and worker_info.feature_rows else None
        read_adapter = AdapterStore(model, limits, tower).load
    return Engine(
        executor,
        options,
        vocabulary=source.vocabulary,
        sampling_defaults=source.sampling_defaults,
        metrics=metrics or EngineMetrics(),
        pacer=pacer,
        step_cost=StepCost(lambda rows: model.weights_read(rows) + model.head_weights),
        read_adapter=read_adapter,
        image_layout=source.vision.layout if source.vision else None,
    )


def _log_choices(worker_info: WorkerInfo) -> None:
    capacity = worker_info.capacity
    log.info(
        "Running on %s in %s, with a window of %d tokens and %.2f GiB of KV cache (%d tokens).",
        worker_info.device,
        worker_info.dtype,
        capacity.max_model_len,
        worker_info.kv_bytes / GIB,
        capacity.pages * capacity.page_size // len(capacity.groups),
    )
    if capacity.states:
        log.info("There is room for %d recurrent states, snapshots included.", capacity.states)
    if draft := worker_info.draft_model:
        log.info(
            "Drafting with the %s.", "multi-token head" if draft.shares_cache else "draft model"
        )
