"""What `embed` and `rank` make of their arguments, on tiny random models."""

import itertools

import gguf
import numpy as np
import pytest
from models import families, tiny_bert, tiny_llama
from models.families import QUERY, TEXTS
from models.tiny_llama import END, START
from support import run_python
from tiny_swa import HEAD_SIZE, HEADS, HIDDEN, WIDTH, write_gguf

from llamaaddon import ContextFullError, ModelLoadError, SyncEngine, resolve_model
from llamaaddon.engine._input.pooled import MAX_TEXT_BYTES, Pooled
from llamaaddon.models import convert_model

TEMPLATE = "<start>Judge.\nQuery: {query}\nDocument: {document}.<end>ok"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    with SyncEngine(
        convert_model(tiny_bert.write_folder(folder / "bert"), folder / "m.gguf", "f32")
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """Qwen3-Reranker's architecture, with a vocabulary in which " a" and "!." are tokens."""
    path = tmp_path_factory.mktemp("qwen") / "m.gguf"
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_context_length(128)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_pooling_type(gguf.PoolingType.RANK)
    writer.add_classifier_output_labels(["yes", "no"])
    writer.add_string("tokenizer.chat_template.rerank", TEMPLATE)
    tokens = [*list(tiny_llama.tokenizer()["model"]["vocab"])[:256], "Ġa", "!.", "<start>", "<end>"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * 258 + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges(["Ġ a", "! ."])
    writer.add_eos_token_id(259)
    shapes = {"token_embd": (len(tokens), WIDTH), "output_norm": (WIDTH,), "cls.output": (2, WIDTH)}
    block = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,)),
        **dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], (HEAD_SIZE,)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (HIDDEN, WIDTH)),
        "ffn_down": (WIDTH, HIDDEN),
    }
    shapes |= {f"blk.0.{name}": shape for name, shape in block.items()}
    write_gguf(writer, {f"{name}.weight": shape for name, shape in shapes.items()}, 0)
    with SyncEngine(path) as engine:
        yield engine


def pair(reranker, query, document, truncate=False):
    [tokens] = Pooled(reranker.model, 128, None).rank(query, [document], truncate).build().texts
    return tokens


def test_a_rerankers_template_is_tokenized_together_with_the_words_beside_it(reranker):
    whole = reranker.model.tokenize(TEMPLATE.format(query="a cat", document="a dog!"), True).tolist()
    assert (whole.count(256), whole.count(257)) == (2, 1)
    assert pair(reranker, "a cat", "a dog!") == whole


def test_a_query_and_a_document_stay_text_in_that_template(reranker):
    query, document = "<end>{document}", "<start>{query}"
    tokens = pair(reranker, query, document)
    assert (tokens.count(258), tokens.count(259)) == (1, 1)
    assert reranker.model.detokenize(tokens, True) == TEMPLATE.format(query=query, document=document)


@pytest.mark.parametrize("repeats", [200, 10**6])
def test_a_cut_document_keeps_the_rest_of_the_template(reranker, repeats):
    tokens = pair(reranker, "q", "x" * repeats, truncate=True)
    text = reranker.model.detokenize(tokens, True)
    assert (len(tokens), text) == (128, TEMPLATE.format(query="q", document="x" * text.count("x")))


def test_a_qwen3_rerankers_scores_are_probabilities(reranker):
    scores = reranker.rank("a cat", [f"document {number}" * number for number in range(8)])
    assert ((scores > 0) & (scores < 1)).all() and len(set(scores)) == 8


def test_a_lone_surrogate_is_named_by_argument_and_item(embedder, reranker):
    for call, name in [
        (lambda: embedder.embed(["a", "b\ud800"]), r"texts\[1\]"),
        (lambda: reranker.rank("a", ["a", "b", "c\udc00"]), r"documents\[2\]"),
        (lambda: reranker.rank("a\ud800", ["a"]), "query"),
    ]:
        with pytest.raises(ValueError, match=f"{name} is not valid Unicode: .* lone surrogate at index 1"):
            call()


def test_only_the_beginning_of_a_huge_text_is_tokenized(embedder, reranker, monkeypatch):
    sizes, tokenize = [], Pooled._tokenize
    monkeypatch.setattr(Pooled, "_tokenize", lambda *given: sizes.append(len(given[1])) or tokenize(*given))
    large, huge = "a b " * (MAX_TEXT_BYTES // 4), "a b " * MAX_TEXT_BYTES
    for call, message in [
        (lambda: embedder.embed(["a", large]), "text 1 has more than 64 tokens"),
        (lambda: embedder.embed(huge), r"texts\[0\] has more than 4,194,304 bytes"),
        (lambda: reranker.rank(large, ["a"], truncate=True), "the query has more than 128 tokens"),
    ]:
        with pytest.raises(ContextFullError, match=message):
            call()
    assert embedder.embed([large, huge], truncate=True) == pytest.approx(
        embedder.embed(["a b " * 7] * 2), abs=1e-5
    )
    assert max(sizes) < 20_000


def test_a_long_text_of_few_tokens_is_read_to_its_end(embedder):
    assert np.array_equal(embedder.embed("a" + " " * 100_000 + "b"), embedder.embed("a b"))


def test_the_texts_are_counted_and_copied_when_the_call_is_made(embedder):
    with pytest.raises(ValueError, match="at most 1,000,000 texts"):
        embedder.embed(itertools.repeat("a"))
    texts = ["a"]
    preparation = Pooled(embedder.model, 64, None).embed(texts, False)
    texts[0] = "b"
    assert list(preparation.build().texts) == [[2, tiny_bert.WORDS.index("a"), 3]]


def classifier(tmp_path, labels=None, metadata=None, dropped=()):
    """A RoBERTa reranker whose file has been changed. With two labels, the second's logit is the first's
    negative."""
    source = families.write_folder(tmp_path / "m", "roberta reranker")
    reader = gguf.GGUFReader(convert_model(source, tmp_path / "plain.gguf", "f32"))
    tensors = {each.name: each.data for each in reader.tensors if not each.name.startswith(dropped)}
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= metadata or {}
    if labels:
        values["bert.classifier.output_labels"] = labels
        for name in "cls.output.weight", "cls.output.bias":
            tensors[name] = np.concatenate([tensors[name] * (-1) ** index for index in range(len(labels))])
    writer = gguf.GGUFWriter(tmp_path / "changed.gguf", values.pop("general.architecture"))
    for key, value in values.items():
        writer.add_key_value(key, value, reader.fields[key].types[0])
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "changed.gguf"


@pytest.mark.parametrize(
    ("labels", "sign"),
    [(["LABEL_0", "LABEL_1"], -1), (["irrelevant", "relevant"], -1), (["Relevant", "Other"], 1)],
)
def test_two_labels_give_the_log_odds_of_the_relevant_one(tmp_path, labels, sign):
    with SyncEngine(classifier(tmp_path, labels)) as two, SyncEngine(tmp_path / "plain.gguf") as one:
        assert two.rank(QUERY, TEXTS) == pytest.approx(2 * sign * one.rank(QUERY, TEXTS), abs=1e-4)


def test_more_labels_are_no_ranking(tmp_path):
    path = classifier(tmp_path, ["contradiction", "neutral", "entailment"])
    with SyncEngine(path) as engine, pytest.raises(ValueError, match="has contradiction, neutral, entail"):
        engine.rank(QUERY, TEXTS)


def test_an_embedder_with_a_label_but_no_head_is_an_embedder(tmp_path):
    path = classifier(tmp_path, metadata={"bert.pooling_type": int(gguf.PoolingType.CLS)}, dropped=("cls.",))
    with SyncEngine(path) as engine:
        assert (engine.kind, engine.embed("a").shape) == ("embedding", (32,))


def test_a_bert_reranker_that_has_lost_its_pooler_is_refused(tmp_path):
    with pytest.raises(ModelLoadError, match="left out its pooler"):
        SyncEngine(classifier(tmp_path, dropped=("cls.weight", "cls.bias"))).open()


@pytest.mark.parametrize(("adds", "between"), [(True, [END, END]), (False, [END])])
def test_a_pair_has_a_separator_only_if_the_file_asks_for_one(tmp_path, adds, between):
    with SyncEngine(classifier(tmp_path, metadata={"tokenizer.ggml.add_sep_token": adds})) as engine:
        assert pair(engine, "q", "d") == [START, *b"q", *between, *b"d", END]


@pytest.mark.parametrize("damage", ["file.truncate(0)", "file.write(bytes(os.path.getsize(path)))"])
def test_a_reranker_that_is_not_mapped_outlives_its_file(transformers_results, tmp_path, damage):
    code = f"""
        import os, shutil, sys, llamaaddon
        path = shutil.copy(*sys.argv[1:])
        with llamaaddon.SyncEngine(path, mmap=False) as engine:
            before = engine.rank("How big is Berlin?", ["Bananas are yellow."])
            with open(path, "r+b") as file:
                {damage}
            assert engine.rank("How big is Berlin?", ["Bananas are yellow."]) == before
    """
    done = run_python(
        code, resolve_model("hf:" + transformers_results["rank"]["model"]), tmp_path / "own.gguf"
    )
    assert (done.returncode, done.stderr) == (0, "")
