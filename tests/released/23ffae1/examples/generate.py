"""Generate with the addon alone: fill a batch, decode it, sample, repeat."""

import asyncio
import codecs

import llamaaddon


async def main() -> None:
    path = llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    async with (
        llamaaddon.AddonModel(path) as model,
        llamaaddon.AddonContext(model, contextSize=256) as context,
    ):
        sampler = llamaaddon.AddonSampler(model)
        sampler.applyConfig(temperature=0.7, topK=40, seed=1)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span tokens

        tokens, position = model.tokenize("The three primary colours are", False).tolist(), 0
        for _ in range(24):
            context.initBatch(len(tokens))
            [index] = context.addToBatch(0, position, tokens, [len(tokens) - 1])
            await context.decodeBatch()
            token = await context.sampleToken(index, sampler)
            if model.isEogToken(token):
                break
            print(decoder.decode(model.getTokenBytes(token)), end="", flush=True)
            tokens, position = [token], position + len(tokens)
        print()


if __name__ == "__main__":
    asyncio.run(main())
