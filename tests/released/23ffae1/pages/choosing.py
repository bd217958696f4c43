import llamaaddon

llm = await llamaaddon.Engine().open()

print(await llm.classify("What is the capital of France? Answer in one word.", ["Rome", "Paris", "Bern"]))

score = await llm.score("The capital of France is", " Paris.")
print(sum(score.logprobs), score.is_greedy)

reply = await llm.complete("The capital of France is", top_logprobs=3, max_tokens=1)
print({llm.model.detokenize([token]): logprob for token, logprob in reply.top_logprobs[0].items()})

reply = await llm.chat("Name a colour.", n=4, seed=1, max_tokens=8)
print([candidate.text for candidate in reply.candidates])

reply = await llm.complete("The best thing about the sea is", beams=4, stop=".", max_tokens=8)
print([candidate.text for candidate in reply.candidates])

def never_twice(tokens, logits):
    logits[tokens[-1]] = float("-inf")


print((await llm.complete("la la la", logits_processor=never_twice, max_tokens=8)).text)
await llm.close()
