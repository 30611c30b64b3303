"""What a route works with: one model's input processor, and its engines."""

import functools
from collections.abc import Sequence

from PIL import Image

from dovetail_engine.inputs.processor import InputProcessor
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.errors import NO_TOWER_WEIGHTS, ModelError
from dovetail_engine.protocol.fingerprint import Parts
from dovetail_engine.protocol.images import Size
from dovetail_engine.protocol.pooling import Task
from dovetail_engine.protocol.request import Request
from dovetail_serve.cluster.messages import IMAGES_PART, ReplicaStatus, text_parts
from dovetail_serve.cluster.training.orders import CatchUp
from dovetail_serve.cluster.training.state import StateStore
from dovetail_serve.ingress import limits
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.feeds import Feeds
from dovetail_serve.ingress.metrics import IngressMetrics
from dovetail_serve.settings import Settings

_ROUTES: dict[Task, str] = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "score": "/v1/rerank",
}


def _open_store(settings: Settings) -> StateStore:
    store = StateStore(settings)
    try:
        store.create()
    except OSError as error:
        raise ModelError(
            f"weight_update_dir, {settings.weight_update_dir}, must be a folder that the server "
            f"can write to: {error.strerror}."
        ) from None
    return store


def _agreed(each: Sequence[Parts]) -> Parts | None:
    return each[0] if all(parts == each[0] for parts in each) else None


class Service:
    def __init__(self, settings: Settings, feeds: Feeds, metrics: IngressMetrics) -> None:
        self.settings = settings
        self._feeds = feeds
        self._metrics = metrics
        self.store = _open_store(settings) if settings.run else None
        """What trainers have asked for, if their routes are on."""
        checkpoint = Checkpoint(settings.model, settings.revision, settings.chat_template)
        self.quantisation = checkpoint.quantisation_method
        self.tied_head = checkpoint.config.tied_head
        self._vision = checkpoint.vision
        self.processor = InputProcessor.load(
            checkpoint,
            settings.engine_options(),
            max_pooled_tokens=limits.MAX_PROMPT_TOKENS,
            pushed_adapters=self.store.adapter_folders if self.store else dict,
        )
        """That of the model itself. A request gets its processor from `processor_for`."""
        self.processor.warm_up()
        self._as_loaded = self.processor
        self.engine_parts: Parts | None = None
        """The replicas' parts of the fingerprint, if they agreed when they were last asked.

        It has the tower's part only if they agreed on that too.
        """

    @functools.cached_property
    def pixels_per_token(self) -> int:
        """For a model that takes images. Every tile has the same, so any one shows it."""
        assert self._vision
        layout = self._vision.layout
        size = Size(64, 64)
        tile = layout.tiles(Image.new("L", size), layout.max_reduction)[0]
        return tile.width * tile.height // layout.grids(size, layout.max_reduction)[0].tokens

    def learn(self, statuses: Sequence[ReplicaStatus]) -> None:
        """A replica lowers `max_model_len` if its memory is short, and may find no tower."""
        max_model_len = min(status.max_model_len for status in statuses)
        processor = self._as_loaded.with_max_model_len(max_model_len)
        if processor.takes_images and not any(IMAGES_PART in each.parts for each in statuses):
            processor = processor.without_images(NO_TOWER_WEIGHTS)
        self.processor = processor
        parts = [status.parts for status in statuses]
        self.engine_parts = _agreed(parts) or _agreed([*map(text_parts, parts)])

    async def lacks_tower(self) -> bool:
        """Only a replica can tell, since the ingress reads no weights."""
        if not self.engine_parts and (statuses := await self._feeds.ask_all("status")):
            self.learn(statuses)
        return not self.processor.takes_images

    def check_task(self, wanted: Task) -> None:
        self.processor.check_task(wanted, self.settings.model_names[0], _ROUTES)

    def processor_for(self, name: str | None) -> InputProcessor:
        """That of the model, or of the adapter that a request names. This may read the adapter."""
        if not name or name in self.settings.model_names:
            return self.processor
        if processor := self.processor.for_adapter(name):
            return processor
        raise ApiError(404, f"The model {name!r:.200} does not exist.", "model", "model_not_found")

    def check(self, requests: list[Request]) -> None:
        """Refuse here what a replica would, so that a bad request does not wait for one."""
        limits.check_sequences(requests)
        vocab_size = self.processor.tokenizer.vocabulary.size
        for request in requests:
            if request.choice == 0 or request.expected:
                request.check(vocab_size, self.processor.max_model_len)

    def new_answer(self, requests: list[Request], streamed: bool) -> Answer:
        """This may read a file, so do not call it on the event loop."""
        catch_up = CatchUp(self.store.run, self.store.read().serial) if self.store else None
        return Answer(self._feeds, requests, streamed, self._metrics.resumed.inc, catch_up)
