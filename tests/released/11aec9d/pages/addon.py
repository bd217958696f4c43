import llamaaddon

model = llamaaddon.AddonModel(llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct"))
await model.init()
context = llamaaddon.AddonContext(model, contextSize=1024, sequences=2)  # 512 tokens each
await context.init()
print(model.getModelDescription(), model.getFileTypeName(), context.getSequenceContextSize())

first, second = model.tokenize("The capital of France is", False), model.tokenize("One, two,", False)
context.initBatch(len(first) + len(second))
[after_first] = context.addToBatch(0, 0, first, [len(first) - 1])
[after_second] = context.addToBatch(1, 0, second, [len(second) - 1])
await context.decodeBatch()
logits = context.getLogits(after_second)  # float32, one for each token of the vocabulary

sampler = llamaaddon.AddonSampler(model)  # greedy until configured
sampler.applyConfig(model.getSamplingDefaults() | {"temperature": 0.8, "topK": 40, "seed": 1})
token, probabilities, confidence = await context.sampleToken(after_first, sampler, True, True)
print(model.detokenize([token]), confidence, probabilities[:4])  # [id, p, id, p, ...]

if context.canShift() and context.removeTokenCellsFromSequence(0, 1, 3):
    context.shiftSequenceTokenCells(0, 3, -1, -2)
assert context.getSequenceKvCacheMaxPosition(0) == len(first) - 3

state = await context.getSequenceState(1)
await context.setSequenceState(0, state)  # sequence 0 is now a copy of sequence 1
await model.dispose()
