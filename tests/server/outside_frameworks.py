"""LangChain's standard suites and a pydantic-ai agent, through `connect`. `.ci/clients` runs this file."""

from typing import Literal

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_tests.integration_tests import ChatModelIntegrationTests, EmbeddingsIntegrationTests
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import llamaaddon
from server.serving import EMBEDDER

TOOL_USER = "hf:HuggingFaceTB/SmolLM3-3B:Q4_K_M"
PLAIN = {"reasoning_effort": "none", "temperature": 0, "max_tokens": 96}


class Blocking(httpx2.BaseTransport):
    """Most of LangChain's tests make blocking calls, which this hands to the client's event loop."""

    def __init__(self, portal, client):
        self.portal, self.send = portal, client._client.send

    def handle_request(self, request):
        reply = self.portal.call(self.send, request)
        return httpx2.Response(reply.status_code, headers=reply.headers, content=reply.content)


@pytest.fixture(scope="module")
def reached():
    chat = llamaaddon.Engine(TOOL_USER, context_size=2048)
    engines = {"chat": chat, "other": chat, "embedder": llamaaddon.Engine(EMBEDDER)}
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(llamaaddon.server.connect(engines)) as client,
        httpx2.Client(transport=Blocking(portal, client), trust_env=False) as http,
    ):
        yield client, {"base_url": str(client.base_url), "api_key": "unused", "http_client": http}


class TestChat(ChatModelIntegrationTests):
    chat_model_class = ChatOpenAI
    supports_json_mode = True
    model_override_value = "other"

    @pytest.fixture(autouse=True)
    def _reach(self, reached):
        self.client, self.address = reached

    @property
    def chat_model_params(self):
        clients = {"root_async_client": self.client, "async_client": self.client.chat.completions}
        return {"model": "chat", "stream_usage": True, **PLAIN, **clients, **self.address}

    @pytest.mark.xfail(reason="SmolLM3 may write Japanese as wrong \\u escapes, even with no constraint")
    def test_unicode_tool_call_integration(self, model):
        super().test_unicode_tool_call_integration(model)


class TestEmbeddings(EmbeddingsIntegrationTests):
    embeddings_class = OpenAIEmbeddings

    @pytest.fixture(autouse=True)
    def _reach(self, reached):
        self.client, self.address = reached

    @property
    def embedding_model_params(self):
        as_text = {"check_embedding_ctx_length": False}  # or it sends the tokens of OpenAI's models
        return {"model": "embedder", "async_client": self.client.embeddings, **as_text, **self.address}


class Capital(BaseModel):
    city: Literal["Oslo", "Rome", "Paris"]


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
async def test_a_pydantic_ai_agent_calls_a_tool_streams_and_fills_in_a_type(reached, kind):
    model, asked = kind("chat", provider=OpenAIProvider(openai_client=reached[0])), []
    settings = {"temperature": 0, "max_tokens": 96, "openai_reasoning_effort": "none"}

    def temperature_in(city: str) -> str:
        """Get the current temperature in a city."""
        asked.append(city)
        return "17 degrees"

    result = await Agent(model, tools=[temperature_in], model_settings=settings).run(
        "What is the temperature in Oslo now? Use the tool."
    )
    assert asked == ["Oslo"] and "17" in result.output
    agent = Agent(model, output_type=NativeOutput(Capital), model_settings=settings)
    async with agent.run_stream("What is the capital of Italy?") as stream:
        assert await stream.get_output() == Capital(city="Rome")
