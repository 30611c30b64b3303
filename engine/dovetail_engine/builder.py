"""Puts an engine together from a checkpoint, a worker and an executor."""

import logging
from dataclasses import replace

from dovetail_engine import machine
from dovetail_engine.cache.capacity import GIB
from dovetail_engine.cache.layout import CacheLayout
from dovetail_engine.core.engine import Engine
from dovetail_engine.core.pacing import PrefillPacer
from dovetail_engine.executor.interface import Executor
from dovetail_engine.executor.local import LocalExecutor
from dovetail_engine.executor.pipeline import LaterStages, PipelineExecutor
from dovetail_engine.layers.causal_lm import CausalLM
from dovetail_engine.layers.lora import LoraLimits
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.loader.lora.catalog import AdapterCatalog
from dovetail_engine.loader.lora.retry import retry_while_changing
from dovetail_engine.loader.lora.store import AdapterStore
from dovetail_engine.protocol.errors import ModelError, RequestError
from dovetail_engine.protocol.options import EngineOptions, named_adapters
from dovetail_engine.sampling.host.paths import SamplerPool
from dovetail_engine.spec_decode.model_drafter import DraftModel
from dovetail_engine.spec_decode.step_cost import StepCost
from dovetail_engine.telemetry.metrics import EngineMetrics
from dovetail_engine.worker.loading import ModelSource, explaining_out_of_memory, load_worker
from dovetail_engine.worker.worker import Worker

log = logging.getLogger(__name__)


def load_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    metrics: EngineMetrics | None = None,
    pool: SamplerPool | None = None,
    later: LaterStages | None = None,
    paced: bool = False,
) -> Engine:
    draft = None
    if checkpoint.pooling:  # There is no token to draft or to replay.
        caches = options.prefix_cache and not checkpoint.new_model().bidirectional
        options = replace(options, speculation="off", replay_cache_mb=0, prefix_cache=caches)
    adapters = AdapterCatalog(options)
    if options.draft_model and options.speculation in ("auto", "draft"):
        small = Checkpoint(str(options.draft_model))
        _check_draft(checkpoint, small, options.draft_model)
        draft = ModelSource.open(small, options)
    source = replace(ModelSource.open(checkpoint, options), draft=draft)
    engine = build_engine(source, options, metrics, pool, later, paced)
    try:
        for name in named_adapters(options.lora_modules):
            _check_adapter(engine, adapters, name)
    except RequestError as error:
        raise ModelError(error.message) from None
    return engine


@retry_while_changing
def _check_adapter(engine: Engine, adapters: AdapterCatalog, name: str) -> None:
    if adapter := adapters.find(name):
        engine.load_adapter(adapter)


def _check_draft(checkpoint: Checkpoint, draft: Checkpoint, name: str) -> None:
    """The draft model reads the model's token ids as they are."""
    ours, theirs = (each.tokenizer.backend.get_vocab() for each in (checkpoint, draft))
    short, long = sorted((ours, theirs), key=len)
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
    later: LaterStages | None = None,
    paced: bool = False,
) -> Engine:
    """`paced` bounds each step's prefill by time, for callers who read tokens as they come."""
    if options.stages > 1 and later is None:
        raise ModelError("More than one stage needs Ray's actors. Use the server.")
    options = replace(options, threads=options.threads or machine.available_cores())
    worker, capacity = load_worker(source, options, 0, pool)
    if options.async_scheduling is None:
        options = replace(options, async_scheduling=worker.kernels.device.type != "cpu")
    executor: Executor = LocalExecutor(worker)
    if later:
        others = later.capacities()
        if any(each.page_size != capacity.page_size for each in others):
            raise ModelError("The stages' machines have processors of different vector widths.")
        capacity = capacity.shared_with(others)
        later.start(capacity)
        executor = PipelineExecutor(worker, later, options.stages)
    with explaining_out_of_memory():
        worker.start(capacity)
    model = worker.model
    token_bytes = CacheLayout(model.cache_specs).token_bytes(
        model.caches_of(model.layer_range), worker.kernels.attention, worker.dtype
    )
    log.info(
        "Running on %s in %s, with a window of %d tokens and %.2f GiB of KV cache (%d tokens).",
        *(worker.kernels.device, str(worker.dtype).removeprefix("torch."), capacity.max_model_len),
        capacity.pages * capacity.page_size * token_bytes / GIB,
        capacity.pages * capacity.page_size // len(capacity.groups),
    )
    if capacity.states:
        log.info("There is room for %d recurrent states, snapshots included.", capacity.states)
    row_weights = int(model.weights_read(1))
    head_weights = model.head_weights
    pacer = PrefillPacer(row_weights, head_weights, model.cache_specs) if paced else None
    cost = StepCost(lambda rows: model.weights_read(rows) + head_weights)
    limits = LoraLimits(options.max_loras, options.max_lora_rank, capacity.expert_lora_rank)
    return Engine(
        executor,
        capacity,
        source.vocabulary,
        source.sampling_defaults,
        options,
        metrics or EngineMetrics(),
        pacer=pacer,
        cost=cost,
        draft_model=_draft_model(source, worker),
        load_adapter=AdapterStore(model, limits).load if options.has_lora else None,
    )


def _draft_model(source: ModelSource, worker: Worker) -> DraftModel | None:
    if not worker.drafter:
        return None
    model = worker.model
    small = source.draft.model if source.draft else source.model
    assert isinstance(model, CausalLM)
    read = (model.mtp or small).weights_read(1) + small.head_weights
    log.info("Drafting with the %s.", "multi-token head" if model.mtp else "draft model")
    size = read / (model.weights_read(1) + model.head_weights)
    return DraftModel(worker.drafter, shares_cache=model.mtp is not None, size=size)
