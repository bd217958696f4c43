import llamaaddon

async with llamaaddon.Engine("hf:HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    async for text in llm.chat("Name three rivers.", max_tokens=30):
        print(text, end="")

from pydantic import BaseModel


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "Rain, 11 °C"


class Person(BaseModel):
    name: str
    age: int


with llamaaddon.SyncEngine() as llm:
    done = llm.run(
        "Is it wet in Oslo?", tools=[get_weather], tool_choice="required", max_steps=2, max_tokens=48
    )
    print(done.text)
    print(llm.chat("Maria is 34. Describe her as JSON.", schema=Person, temperature=0).value)

from PIL import Image

picture = Image.new("RGB", (256, 256), "red")  # or Path("receipt.jpg")
with llamaaddon.SyncEngine("hf:HuggingFaceTB/SmolVLM-256M-Instruct", image_tokens=64) as llm:
    print(llm.chat([{"role": "user", "content": [picture, "What colour is this?"]}], max_tokens=8).text)
