"""A web service that streams answers. It needs `pip install fastapi uvicorn`.

python examples/service.py
curl -N localhost:8000/chat -H 'content-type: application/json' -d '{"prompt": "Hi"}'
"""

import argparse
import contextlib
from collections.abc import AsyncIterator

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

import llamaaddon
from llamaaddon.engine import Stats


class Question(BaseModel):
    prompt: str
    max_tokens: int = Field(256, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, llamaaddon.Engine]]:
    async with llamaaddon.Engine(sequences=4, context_size=2048, max_waiting=16) as llm:
        yield {"llm": llm}


app = FastAPI(lifespan=lifespan)


@app.post("/chat")
async def chat(question: Question, request: Request) -> StreamingResponse:
    llm: llamaaddon.Engine = request.state.llm
    answer = llm.chat(question.prompt, max_tokens=question.max_tokens, temperature=question.temperature)
    try:
        await answer.accepted()  # while an error can still be a status code
    except llamaaddon.ContextFullError as error:
        raise HTTPException(413, f"the prompt needs {error.needed} tokens of {error.available}") from None
    except llamaaddon.OverloadedError:
        raise HTTPException(429, "try again soon", {"Retry-After": "1"}) from None
    # When the client disconnects, the response stops iterating, and that frees the sequence.
    return StreamingResponse(answer, media_type="text/plain")


@app.get("/stats")
async def stats(request: Request) -> Stats:
    llm: llamaaddon.Engine = request.state.llm
    return llm.stats()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port)
