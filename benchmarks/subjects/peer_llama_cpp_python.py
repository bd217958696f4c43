"""llama-cpp-python as a subject, through its token generator, which is quicker than `create_completion`."""

import functools
import json
from time import perf_counter

import llama_cpp
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from protocol import Message, serve


class Subject:
    def __init__(self, setup: Message) -> None:
        draft_tokens = setup["draft_tokens"]
        self._llm = llama_cpp.Llama(
            setup["model"],
            n_ctx=setup["context_size"],
            n_threads=setup["threads"],
            n_threads_batch=setup["threads"],
            flash_attn=True,
            no_perf=True,
            seed=1,
            verbose=False,
            draft_model=LlamaPromptLookupDecoding(3, draft_tokens) if draft_tokens else None,
            logits_all=bool(draft_tokens),
        )
        self._vocabulary = llama_cpp.llama_model_get_vocab(self._llm.model)
        self.hello = {
            "version": llama_cpp.__version__,
            "system": llama_cpp.llama_print_system_info().decode(),
        }

    def generate(self, job: Message) -> Message:
        [prompt], sampling = job["prompts"], job["sampling"]
        grammar = _compile(job.get("grammar"), json.dumps(job["schema"]) if "schema" in job else None)
        self._llm.reset()
        pieces = []
        start = perf_counter()
        for token in self._llm.generate(
            prompt,
            temp=sampling["temperature"],
            top_k=sampling["top_k"],
            top_p=sampling["top_p"],
            min_p=0,
            grammar=grammar,
        ):
            if grammar is not None and llama_cpp.llama_vocab_is_eog(self._vocabulary, token):
                break
            pieces.append(self._llm.detokenize([token]))
            if len(pieces) == job["tokens"]:
                break
        text = b"".join(pieces).decode(errors="replace")
        return {"seconds": perf_counter() - start, "tokens": len(pieces), "text": text}


@functools.cache
def _compile(grammar: str | None, schema: str | None) -> llama_cpp.LlamaGrammar | None:
    if schema is not None:
        return llama_cpp.LlamaGrammar.from_json_schema(schema, verbose=False)
    return None if grammar is None else llama_cpp.LlamaGrammar.from_string(grammar, verbose=False)


if __name__ == "__main__":
    serve(Subject)
