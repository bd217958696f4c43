import json

import llamaaddon
from llamaaddon import AddonGrammar, AddonGrammarEvaluationState, AddonSampler

answer = AddonGrammar('root ::= ("yes" | "no") "."?')
assert answer.isTextCompatible("no.")
assert not answer.isTextCompatible("n")  # a valid beginning is not enough

phone = AddonGrammar.fromRegex(r"\d{3}-\d{4}")
capital = AddonGrammar.fromJsonSchema(
    {
        "type": "object",
        "properties": {"capital": {"enum": ["Berlin", "Paris", "Rome"]}},
        "required": ["capital"],
    }
)

path = llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
async with llamaaddon.AddonModel(path) as model, llamaaddon.AddonContext(model, contextSize=256) as context:
    sampler = AddonSampler(model)
    sampler.applyConfig(grammarEvaluationState=AddonGrammarEvaluationState(model, capital))

    tokens, position, output = model.tokenize("The capital of France, as JSON:\n"), 0, b""
    while True:
        context.initBatch(len(tokens))
        [index] = context.addToBatch(0, position, tokens, [len(tokens) - 1])
        await context.decodeBatch()
        token = await context.sampleToken(index, sampler)
        if model.isEogToken(token):
            break
        output += model.getTokenBytes(token)
        tokens, position = [token], position + len(tokens)

print(json.loads(output))
