"""Retrieval-augmented generation at one address. Start the server of examples/rag.yaml first."""

import sys

import numpy as np
from openai import OpenAI

NOTES = [
    "The night ferry to Skye leaves from pier 4 at 22:15.",
    "Bicycles travel free on every ferry.",
    "The harbour cafe closes at 18:00.",
    "The morning ferry to Mull leaves from pier 2 at 07:40.",
    "Dogs must be kept on a lead on deck.",
]
QUESTION = "Which pier does the ferry to Skye leave from?"

client = OpenAI(
    base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1", api_key="none"
)


def embed(texts: list[str], priority: int) -> np.ndarray:
    reply = client.embeddings.create(model="embed", input=texts, extra_body={"priority": priority})
    return np.array([each.embedding for each in reply.data])


# Indexing is batch work, so it gives way to live questions.
similarity = embed(NOTES, priority=10) @ embed([QUESTION], priority=0)[0]
found = [NOTES[index] for index in np.argsort(-similarity)[:3]]

body = {"model": "rerank", "query": QUESTION, "documents": found, "top_n": 1}
best = client.post("/rerank", body=body, cast_to=dict)["results"][0]["document"]["text"]
print("Source:", best)

messages = [{"role": "user", "content": f"{best}\n\n{QUESTION}"}]
answer = client.chat.completions.create(
    model="chat", messages=messages, temperature=0, max_tokens=40
)
print("Answer:", answer.choices[0].message.content)
