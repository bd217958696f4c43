import llamaaddon


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "Rain, 11 °C"


llm = await llamaaddon.Engine().open()
question = "What is the weather in Oslo?"
done = await llm.run(question, tools=[get_weather], tool_choice="required", max_steps=2, max_tokens=48)
print(done.text, done.messages)

messages = [{"role": "user", "content": question}]
reply = await llm.chat(messages, tools=[get_weather], tool_choice="get_weather", temperature=0, max_tokens=48)
messages.append(reply.message)
for call in reply.tool_calls:
    messages.append({"role": "tool", "tool_call_id": call.id, "content": get_weather(**call.arguments)})
print((await llm.chat(messages, tools=[get_weather], max_tokens=16)).text)
await llm.close()
