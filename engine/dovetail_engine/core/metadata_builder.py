"""Turns the state of sequences' rules into what the sampler needs for their next tokens."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dovetail_engine.core.sequence import Sequence
from dovetail_engine.grammar.compiler import GrammarCompiler
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.sampling import SamplingMetadata, TokenHistory
from dovetail_engine.protocol.step import SamplingInput
from dovetail_engine.sampling.host.plugins import Plugins


class MetadataBuilder:
    def __init__(self, grammars: GrammarCompiler, plugins: Plugins, options: EngineOptions) -> None:
        self._plugins = plugins
        self._grammars = grammars
        self._dump = options.dump_logits
        self.all_on_host = options.all_on_host
        self._counted: dict[int, int] = {}
        """For each request slot, how many of its sequence's tokens are in its penalty counts."""

    def admit(self, sequence: Sequence) -> None:
        self._counted[sequence.allocation.table.slot] = 0

    def update_counts(self, penalised: Iterable[Sequence], inputs: SamplingInput) -> None:
        """Add to `inputs` the tokens that the counts in these sequences' slots lack."""
        counted_in = self._counted
        updates: list[int] = []
        for sequence in penalised:
            slot = sequence.allocation.table.slot
            tokens = sequence.tokens
            counted = counted_in[slot]
            counted_in[slot] = len(tokens)
            if counted:
                for token in tokens[counted:]:
                    updates += slot, token
            else:
                request = sequence.request
                seen = [] if request.params.repetition_penalty == 1 else list(request.prompt)
                inputs.new_counts[slot] = TokenHistory(seen, tokens[sequence.prompt_length :])
        inputs.count_updates.fromlist(updates)

    def fill_masks(self, sequences: Iterable[Sequence], deadline: float) -> list[Sequence]:
        """Bring grammars' masks up to date, and return the sequences that there was no time for.

        Requests take turns, so the many choices of one slow grammar keep no other from its mask.
        """
        due = [(s, rule) for s in sequences if (rule := s.answer.grammar) and rule.wants_mask]
        if not due:
            return []
        due.sort(key=lambda pair: -pair[1].deferrals)
        turns: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        due.sort(key=lambda pair: next(turns[pair[0].request.id]))
        done = 0
        while done < len(due) and time.monotonic() < deadline:
            rules = [rule for _, rule in due[done : done + self._grammars.threads]]
            masks = self._grammars.masks([rule.matcher for rule in rules])
            for rule, mask in zip(rules, masks, strict=True):
                rule.set_mask(mask)
            done += len(rules)
        for _, rule in due[done:]:
            rule.defer()
        return [sequence for sequence, _ in due[done:]]

    def build(self, sequences: list[Sequence], positions: list[int]) -> dict[int, SamplingMetadata]:
        """The metadata of each draw for which its slot is not enough.

        Only a sequence that is not `stateful` can be asked about a position past its next.
        """
        return {
            draw: metadata
            for draw, sequence in enumerate(sequences)
            if sequence.needs_metadata or self.all_on_host
            if (metadata := self._build(sequence, positions[draw]))
        }

    def _build(self, sequence: Sequence, position: int) -> SamplingMetadata | None:
        answer = sequence.answer
        names = answer.tool_names
        redrawing = names and names.redrawing and position == sequence.generated
        if sequence.plain and not (self.all_on_host or redrawing):
            return None
        params = sequence.request.params
        metadata = sequence.metadata(position)
        metadata.dump = self._dump
        for rule in answer.rules:
            rule.edit(metadata)
        if names and redrawing:
            names.edit(metadata)
        if answer.grammar and (error := answer.grammar.error):
            metadata.error = f"The grammar failed: {error}"
        if params.logits_processor_args and metadata.forced is None:
            metadata.plugins = self._plugins.due(params, metadata.greedy)
        if metadata.plugins:
            prompt = sequence.request.prompt
            metadata.tokens = TokenHistory(list(prompt), sequence.tokens[len(prompt) :])
        return metadata
