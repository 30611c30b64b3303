"""The routes of Anthropic's API."""

from dovetail_serve.ingress.anthropic.generation import MessagesGeneration
from dovetail_serve.ingress.anthropic.replies import TokenCount
from dovetail_serve.ingress.anthropic.request import MessagesBody
from dovetail_serve.ingress.http.routing import Endpoint, Routes
from dovetail_serve.ingress.http.sse import Framing
from dovetail_serve.ingress.service import Service

_EXAMPLE = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}


def count_tokens(service: Service, body: MessagesBody) -> TokenCount:
    service.check_task("generate")
    processor = service.processor_for(body.model)
    with body.errors_in_protocol_terms():
        request = body.requests(processor, "")[0]
        body.check_image_sizes(service, request)
    return {"input_tokens": len(request.prompt)}


routes = Routes()
routes.engine(
    Endpoint("/v1/messages", "createMessage", "Answer in Anthropic's Messages protocol", _EXAMPLE),
    MessagesGeneration,
    Framing(named=True, keep_alive='event: ping\ndata: {"type":"ping"}\n\n'),
)
routes.post(
    Endpoint(
        "/v1/messages/count_tokens",
        "countTokens",
        "Count the prompt that /v1/messages would make",
        _EXAMPLE,
    ),
    count_tokens,
)
