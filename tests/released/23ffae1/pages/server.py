import atexit
import subprocess
import sys

from langchain_openai import ChatOpenAI
from openai import OpenAI

command = [sys.executable, "-m", "llamaaddon", "serve", "--port=0"]
server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
atexit.register(server.terminate)
url = server.stdout.readline().split()[-1]  # Serving on http://127.0.0.1:PORT/v1

client = OpenAI(base_url=url, api_key="none")
name = client.models.list().data[0].id
messages = [{"role": "user", "content": "Name a river."}]
for chunk in client.chat.completions.create(model=name, messages=messages, max_tokens=16, stream=True):
    print(chunk.choices[0].delta.content or "", end="")

print(ChatOpenAI(base_url=url, api_key="none", model=name, max_tokens=16).invoke("Hi").text)

import contextlib

from fastapi import FastAPI

import llamaaddon

engine = llamaaddon.Engine(max_waiting=64)


@contextlib.asynccontextmanager
async def lifespan(app):
    async with engine:
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/llm", llamaaddon.server.create_app({"chat": engine}, allowed_hosts=["llm.example"]))
