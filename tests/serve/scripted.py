"""Scripted replicas, in the place of Serve's handle."""

import asyncio

from dovetail_engine import SamplingParams
from dovetail_engine.protocol.request import fan_out
from dovetail_serve.cluster.feed_message import FeedMessage
from dovetail_serve.cluster.messages import Admitted, Caller, FeedOpened
from dovetail_serve.ingress.answer import Answer
from dovetail_serve.ingress.feeds import Feeds

DIES, FREEZES = ConnectionError(), object()


class Call:
    """A streaming call, which reads a generator."""

    def __init__(self, messages, on_cancel=lambda: None):
        self._messages, self.cancel = messages, on_cancel

    def __anext__(self):
        return anext(self._messages)


class ScriptedReplicas:
    """Each call for an answer follows the next script: a verdict, and then lists of outputs.

    A script that admits the answer is a replica of its own, so it first opens a feed.
    """

    def __init__(self, *scripts):
        self._scripts, self._feed = list(scripts), None
        self.jobs, self.cancelled = [], []

    def options(self, **_):
        return self

    def remote(self, job):
        script = iter(self._scripts.pop(0)) if self._feed is None else None
        if script is None:
            joined, self._feed = self._feed, None
            joined.set_result(job.ticket)
            verdict = FREEZES  # The call of an admitted answer says nothing.
        elif isinstance(verdict := next(script), Admitted):
            self._feed = asyncio.Future()
            return Call(self._run_feed(verdict, self._feed, script))
        self.jobs.append(job)
        number = len(self.jobs)
        return Call(_play([verdict]), lambda: self.cancelled.append(number))

    async def _run_feed(self, admitted, joined, script):
        yield FeedOpened(*admitted)
        ticket = await joined
        yield next(FeedMessage([ticket], [ticket], [], [], [], []).pieces())
        async for outputs in _play(script):
            for piece in FeedMessage([], [], [ticket] * len(outputs), outputs, [], []).pieces():
                yield piece


async def _play(script):
    for message in script:
        await asyncio.sleep(0)
        if message is FREEZES:
            await asyncio.Event().wait()
        if message is DIES:
            raise message
        yield message


def answer_from(replicas):
    feeds = Feeds(replicas, Caller("ingress", "model"))
    return Answer(feeds, fan_out("a", [[5]], SamplingParams()), True, print)
