"""Another Ray Serve deployment calls Dovetail through its handle, with no HTTP.

python examples/composition.py [MODEL]
"""

import sys
from collections.abc import AsyncIterator

from ray import serve
from ray.serve.handle import DeploymentHandle

import dovetail_serve


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Tutor:
    def __init__(self, llm: DeploymentHandle) -> None:
        self._llm, self._streaming = llm, llm.options(stream=True)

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


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    llm = serve.run(dovetail_serve.app({"model": model}), name="dovetail")
    # Elsewhere in the cluster, serve.get_app_handle("dovetail") gives the same handle.
    tutor = serve.run(Tutor.bind(llm), name="tutor", route_prefix=None)

    question = "What is the capital of France?"
    print("Whole:", tutor.answer.remote(question).result())
    print("Streamed:", "".join(tutor.options(stream=True).explain.remote(question)))
    print("Refused:", tutor.answer.remote(question, temperature=-1).result())


if __name__ == "__main__":
    main(*sys.argv[1:])
