"""Another Ray Serve deployment calls Dovetail through its handle, with no HTTP.

python examples/composition.py [MODEL [PORT]]
"""

import asyncio
import sys
from collections.abc import AsyncIterator

from ray import serve
from ray.serve.handle import DeploymentHandle

import dovetail_serve


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Tutor:
    def __init__(self, llm: DeploymentHandle) -> None:
        self._llm = llm
        self._streaming = llm.options(stream=True)

    async def answer(self, question: str, temperature: float = 0) -> str:
        try:
            reply = await self._llm.chat.remote(self._body(question, temperature))
        except dovetail_serve.ApiError as error:
            return f"{error.status} for {error.param}: {error.message}"
        return reply["choices"][0]["message"]["content"]

    async def explain(self, question: str) -> AsyncIterator[str]:
        async for chunk in self._streaming.chat.remote(self._body(question, 0) | {"stream": True}):
            yield chunk["choices"][0]["delta"].get("content", "")

    def _body(self, question: str, temperature: float) -> dict[str, object]:
        messages = [{"role": "user", "content": question}]
        return {"messages": messages, "temperature": temperature, "max_tokens": 16}


async def ask(tutor: DeploymentHandle) -> None:
    """On the fast path, a handle works only inside an event loop."""
    question = "What is the capital of France?"
    print("Whole:", await tutor.answer.remote(question))
    pieces = [piece async for piece in tutor.options(stream=True).explain.remote(question)]
    print("Streamed:", "".join(pieces))
    print("Refused:", await tutor.answer.remote(question, temperature=-1))


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", port: str = "8000") -> None:
    llm = serve.run(dovetail_serve.app({"model": model, "port": port}), name="dovetail")
    # Elsewhere in the cluster, serve.get_app_handle("dovetail") gives the same handle.
    asyncio.run(ask(serve.run(Tutor.bind(llm), name="tutor", route_prefix=None)))


if __name__ == "__main__":
    main(*sys.argv[1:])
