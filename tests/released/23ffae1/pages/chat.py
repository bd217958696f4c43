import llamaaddon

llm = llamaaddon.SyncEngine().open()
messages = [
    {"role": "system", "content": "Answer in one sentence."},
    {"role": "user", "content": "What is the capital of France?"},
]
messages.append(llm.chat(messages, max_tokens=12).message)
messages.append({"role": "user", "content": "And of Italy?"})
print(llm.chat(messages, max_tokens=12).text)

messages = [{"role": "user", "content": "Greet me like a pirate."}, {"role": "assistant", "content": "Ahoy"}]
print("Ahoy" + llm.chat(messages, continue_final_message=True, max_tokens=8).text)
llm.close()
