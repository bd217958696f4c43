import llamaaddon

manual = "Press the red button to start, and the green one to stop. " * 5
for question in "How do I start?", "How do I stop?":
    with llamaaddon.SyncEngine(cache_dir="prompts") as llm:
        print(llm.chat(manual + question, max_tokens=4).usage)
