"""Bans the token that would complete a forbidden run of tokens."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.base import Rule
from dovetail_engine.text.vocabulary import Run, Vocabulary


class BannedRuns:
    """The runs' last tokens, by the tokens before them. An answer's sequences share one."""

    def __init__(self, runs: Iterable[Run]) -> None:
        lasts: defaultdict[Run, set[int]] = defaultdict(set)
        for run in filter(None, runs):
            lasts[run[:-1]].add(run[-1])
        self.lasts = {prefix: np.array(sorted(ids), np.int32) for prefix, ids in lasts.items()}
        self.prefix_lengths = sorted({len(prefix) for prefix in lasts})

    @property
    def single_tokens(self) -> list[int]:
        """The runs of one token, which are banned at every position."""
        return self.lasts[()].tolist() if () in self.lasts else []


def spell_words(words: Iterable[str], vocabulary: Vocabulary) -> list[Run]:
    """As in vLLM, a word is banned as the tokenizer splits it, with and without a space before."""
    texts = [space + word.lstrip() for word in words for space in ("", " ")]
    runs = [tuple(vocabulary.encode(text)) for text in texts]
    return [run for run in runs if max(run, default=0) < vocabulary.size]


class BadWords(Rule):
    """Only the answer's own tokens count towards a run."""

    def __init__(self, runs: BannedRuns) -> None:
        self._runs = runs
        self._longest = max(runs.prefix_lengths, default=0)
        self._recent: Run = ()
        self.stateful = self._longest > 0

    def edit(self, metadata: SamplingMetadata) -> None:
        recent = self._recent
        lasts = self._runs.lasts
        prefixes = (
            recent[len(recent) - n :] for n in self._runs.prefix_lengths if n <= len(recent)
        )
        for prefix in filter(lasts.__contains__, prefixes):
            metadata.ban(lasts[prefix])

    def observe(self, event: TokenEvent) -> None:
        if self._longest:
            self._recent = (*self._recent, event.token)[-self._longest :]
