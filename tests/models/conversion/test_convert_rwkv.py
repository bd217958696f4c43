"""RWKV conversions of random checkpoints, against results recorded from the `rwkv` package."""

import collections
import functools
import json
import pickle
import random
import sys
import zipfile
from pathlib import Path

import jinja2
import numpy as np
import pytest
import rwkv
from models.evaluation import log_softmax, logits
from models.rwkv_checkpoints import VERSIONS, random_tensors, write_checkpoint
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

import llamaaddon
from llamaaddon.errors import ModelLoadError
from llamaaddon.models import convert_model, resolve_model
from llamaaddon.models.conversion.pickles import unpickle

RECORDED = json.loads((Path(__file__).parents[2] / "data/rwkv-results.json").read_bytes())
SMALL = np.ones((2, 4), np.float32)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rwkv")

    @functools.cache
    def converted(version):
        checkpoint = write_checkpoint(folder / "random.pth", random_tensors(version))
        return convert_model(checkpoint, folder / f"{version}.gguf", "f32")

    return converted


async def recorded_and_actual(path, version):
    rows = log_softmax(await logits(path, RECORDED["tokens"]))
    columns = np.array([[best, *RECORDED["probes"]] for best in RECORDED[version]["best"]])
    return np.array(RECORDED[version]["logprobs"]), np.take_along_axis(rows, columns, axis=1)


@pytest.mark.parametrize("version", VERSIONS)
async def test_log_probabilities_match_the_rwkv_package(converted, version):
    recorded, actual = await recorded_and_actual(converted(version), version)
    np.testing.assert_allclose(actual, recorded, atol=1e-3, rtol=0)


async def test_a_strided_bfloat16_checkpoint_resolves_to_a_close_q8_0(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path))
    tensors = {name: np.asfortranarray(values) for name, values in random_tensors("7").items()}
    path = resolve_model(write_checkpoint(tmp_path / "random.pth", tensors, bfloat16=True))
    recorded, actual = await recorded_and_actual(path, "7")
    assert np.abs(actual - recorded).mean() < 0.1
    assert "torch" not in sys.modules


@pytest.mark.slow
async def test_the_tokenizer_matches_the_rwkv_package(converted):
    oracle = TRIE_TOKENIZER(str(Path(rwkv.__path__[0], "rwkv_vocab_v20230424.txt")))
    texts = [
        "User: Hello!\n\nAssistant: Hi.\r\n\ttabs   and spaces ",
        "naïve café 猫は可愛い 🦜 Привет مرحبا \u2028\x85\x7f\x00",
        r"C:\new\table \x41 \\ 'single' \"double\"",
        "<s> [PAD65530] <reserved 0> ÿ<reserved 65535> \\xff<reserved 0>",
    ]
    pieces = [piece.decode(errors="ignore") for piece in oracle.idx2token.values()]
    texts += ["\n".join(pieces), "".join(random.Random(0).choices(pieces, k=5000))]
    async with llamaaddon.AddonModel(converted("7"), vocabOnly=True) as model:
        for text in texts:
            tokens = model.tokenize(text, False)
            assert tokens.tolist() == oracle.encode(text)
            assert model.detokenize(tokens) == text
        assert (model.tokenEos(), model.eotToken(), model.shouldPrependBosToken()) == (0, 261, False)


async def test_the_chat_template_keeps_blank_lines_for_the_ends_of_turns(converted):
    async with llamaaddon.AddonModel(converted("7"), vocabOnly=True) as model:
        template = jinja2.Template(model.getMetadata()["tokenizer.chat_template"])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One\r\n\r\nTwo\n"}]
    prompt = template.render(messages=messages, add_generation_prompt=True)
    assert prompt == "System: Be brief.\n\nUser: One\nTwo\n\nAssistant:"


@pytest.mark.parametrize(
    ("names", "refusal"),
    [
        (["att.key.weight_mx"], "already converted"),
        (["att.r_k", "ffn.s_emb.weight"], "ffn.key.weight is missing"),
    ],
)
def test_a_converted_or_incomplete_checkpoint_is_refused_by_name(tmp_path, names, refusal):
    tensors = {"emb.weight": SMALL} | {f"blocks.0.{name}": SMALL for name in ["att.key.weight", *names]}
    with pytest.raises(ModelLoadError, match=refusal):
        convert_model(write_checkpoint(tmp_path / "m.pth", tensors), tmp_path / "m.gguf", "f32")


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with zipfile.ZipFile(tmp_path / "m.pth", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"emb.weight": MakesAFile()}))
    with pytest.raises(ModelLoadError, match=r"refers to \w+\.open"):
        convert_model(tmp_path / "m.pth", tmp_path / "m.gguf", "f32")
    assert not (tmp_path / "made").exists()


def test_a_truncated_checkpoint_is_explained(tmp_path):
    path = write_checkpoint(tmp_path / "m.pth", {"emb.weight": SMALL})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ModelLoadError, match="damaged"):
        convert_model(path, tmp_path / "m.gguf", "f32")


def test_a_flipped_bit_in_a_checkpoints_weights_is_noticed(tmp_path):
    tensors = random_tensors("7")
    path = write_checkpoint(tmp_path / "m.pth", tensors)
    data = bytearray(path.read_bytes())
    data[data.index(tensors["head.weight"].tobytes()[8000:8100])] ^= 1
    path.write_bytes(data)
    with pytest.raises(ModelLoadError, match=r"damaged.*CRC"):
        convert_model(path, tmp_path / "m.gguf", "f32")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_our_pickle_reader_agrees_with_pythons_writer(protocol):
    shared = ("x" * 300, 2**40, -1, 0.5, None, True)
    content = collections.OrderedDict({f"é{n}": [shared, (n,), (), {"a": (n, n)}, [n]] for n in range(1200)})
    content._metadata = {"": {"version": 1}}  # as a module's state_dict has
    data = pickle.dumps(content, protocol)
    assert unpickle(data, lambda *name: lambda arguments: {}, None) == content
