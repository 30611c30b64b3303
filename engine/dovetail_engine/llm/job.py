"""One call of the Python API, whose results are folded from the engine's outputs."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from tqdm.auto import tqdm

from dovetail_engine.core.intake import Prepared
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.outputs import EngineOutput

Result = TypeVar("Result")


class Job(Generic[Result]):
    """Each input is a request of its own. Outputs wait in `inbox` until the caller reads them."""

    def __init__(self, fold: Callable[[Result, EngineOutput], None]) -> None:
        self.results: list[Result] = []
        self.inbox = deque[EngineOutput]()
        self.places: dict[str, int] = {}
        """The index of each unfinished input, by its request's id."""
        self.failure: BaseException | None = None
        self._fold = fold
        self._unstarted: list[Sequence] = []
        self._unfinished = list[int]()
        self._bar: tqdm | None = None
        self._tokens = 0

    def add(self, result: Result, prepared: list[Prepared]) -> None:
        self.places[prepared[0][0].request.id] = len(self.results)
        self.results.append(result)
        self._unfinished.append(len(prepared))
        self._unstarted += [sequence for sequence, _ in prepared]
        self.inbox.extend(output for _, outputs in prepared for output in outputs)

    def take_sequences(self) -> list[Sequence]:
        """Gives up the sequences to the engine, so that each is freed when it finishes."""
        sequences = self._unstarted
        self._unstarted = []
        return sequences

    def show_progress(self) -> None:
        """The bar appears only in a terminal or a notebook."""
        self._bar = tqdm(total=len(self.results), unit="prompt", disable=None, smoothing=0)

    def read(self) -> Iterator[tuple[int, EngineOutput, bool]]:
        """Fold what has come. Each output is given with its input's index, and if that is done."""
        while self.inbox:
            output = self.inbox.popleft()
            index = self.places[output.request_id]
            self._fold(self.results[index], output)
            self._tokens += output.event is not None
            self._unfinished[index] -= output.finish_reason is not None
            if done := not self._unfinished[index]:
                del self.places[output.request_id]
                self._advance()
            yield index, output, done
        if self.failure and self.places:
            raise RuntimeError(f"The call was cut short: {self.failure}") from self.failure

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _advance(self) -> None:
        if self._bar is not None:
            if self._tokens and (seconds := self._bar.format_dict["elapsed"]):
                self._bar.set_postfix_str(f"{self._tokens / seconds:.1f} tok/s", refresh=False)
            self._bar.update()
