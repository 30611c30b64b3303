"""How long the inputs of a request may be, and the errors for those that are not."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from dovetail_engine.protocol.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class Window:
    size: int
    truncates: bool = False
    """Whether an input past `size` is cut even if the request does not ask for that."""
    max_total: int | None = None
    """The most tokens that all the inputs may have together."""
    param: str = ""
    """The field that lists the inputs, if there is one."""

    def length(self, truncate_prompt_tokens: int | None, overhead: int) -> int | None:
        """What an input is cut to, if it is cut. `overhead` of its tokens are not the text's."""
        if overhead >= self.size:
            raise RequestError(
                f"This model's maximum context length is {self.size} tokens. However, its own "
                f"prompt takes {overhead}, which leaves no room for a text.",
                code="context_length_exceeded",
            )
        if truncate_prompt_tokens is None:
            return self.size if self.truncates else None
        length = self.size if truncate_prompt_tokens == -1 else truncate_prompt_tokens
        if not (isinstance(length, int) and overhead < length <= self.size):
            problem = f"must be -1, or from {overhead + 1} to {self.size} for this model."
            raise RequestError.for_field("truncate_prompt_tokens", problem)
        return length

    def check(self, index: int, tokens: int, exact: bool = True) -> None:
        if tokens > self.size:
            count = tokens if exact else "more than that"
            raise RequestError(
                f"This model's maximum context length is {self.size} tokens. However, "
                f"{self._name(index)} comes to {count}. Please shorten it, or have it cut with "
                "the field truncate_prompt_tokens or the setting truncate_embeddings.",
                self._name(index),
                "context_length_exceeded",
            )

    def check_total(self, tokens: int) -> None:
        if self.max_total is not None and tokens > self.max_total:
            problem = f"comes to more than the limit of {self.max_total} tokens over all inputs."
            raise RequestError.for_field(self.param, problem)

    @contextlib.contextmanager
    def naming(self, index: int) -> Iterator[None]:
        """Makes an error about "prompt" name the input at fault."""
        try:
            yield
        except RequestError as error:
            named = error.with_param(self._name(index)) if error.param == "prompt" else error
            named.index = index
            raise named from None

    def _name(self, index: int) -> str:
        return f"{self.param}[{index}]" if self.param else "prompt"
