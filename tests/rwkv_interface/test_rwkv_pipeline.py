"""`PIPELINE`, against the `rwkv` package's tokenizer and its recorded samples."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import rwkv
from numpy.testing import assert_allclose, assert_array_equal
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER
from rwkv_interface.record_pipeline import GENERATION, PROMPT, RESULTS, SAMPLING, draws, generated

from llamaaddon.rwkv.utils import PIPELINE, PIPELINE_ARGS

RECORDED = json.loads(RESULTS.read_bytes())["7"]


class Scripted(PIPELINE):
    """Draws the given tokens, as a script's own sampler would."""

    def __init__(self, model, tokens):
        super().__init__(model)
        self.tokens = iter(tokens)

    def sample_logits(self, logits, **settings):
        return next(self.tokens)


@pytest.mark.slow
def test_encode_and_decode_match_the_rwkv_package(pipeline):
    oracle = TRIE_TOKENIZER(str(Path(rwkv.__path__[0], "rwkv_vocab_v20230424.txt")))
    for text in ("", PROMPT, "naïve 猫は可愛い 🦜 \x00 <s> , . \\n\r\n"):
        assert pipeline.encode(text) == oracle.encode(text)
    choose = random.Random(0)
    lists = [[], [0], [34, 0], [65529], [65530], [65536], [-1], *([token] for token in range(1, 300))]
    for tokens in lists + [choose.sample(range(65536), 4) for _ in range(500)]:
        assert pipeline.decode(tokens) == oracle.decode(tokens)


@pytest.mark.parametrize(("settings", "expected"), list(zip(SAMPLING, RECORDED["draws"], strict=True)))
def test_seeded_draws_match_the_rwkv_package(pipeline, settings, expected):
    assert draws(pipeline, settings) == expected


@pytest.mark.parametrize(("settings", "expected"), list(zip(GENERATION, RECORDED["texts"], strict=True)))
def test_generated_text_matches_the_rwkv_package(pipeline, settings, expected):
    assert generated(pipeline, PIPELINE_ARGS, settings) == expected


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_p": 1}, {0, 1, 2, 3}),
        ({"top_p": 0.5}, {0, 1, 2}),
        ({"top_p": 0.3, "temperature": 100}, {0}),
        ({"top_p": 1, "temperature": 1e-6}, {0}),
    ],
)
def test_top_p_keeps_the_crossing_token_and_its_ties_before_temperature(pipeline, settings, kept):
    logits = np.append(np.log([0.4, 0.25, 0.25, 0.1]), -np.inf)
    np.random.seed(0)
    assert {pipeline.sample_logits(logits, **settings) for _ in range(200)} == kept


def test_the_callback_gets_whole_characters_and_only_listed_tokens_stop(seven):
    parrot = [byte + 1 for byte in "🦜".encode()]
    pieces = []
    scripted = Scripted(seven, [*parrot, 261, 34, 11, 34])
    text = scripted.generate("a", 20, PIPELINE_ARGS(token_stop=[11]), pieces.append)
    assert (pieces, text) == (["🦜", "\n\n", "!"], "🦜\n\n!")


def test_no_text_is_lost_after_token_0_or_a_stray_byte(seven, pipeline):
    one, stray = pipeline.encode("one"), 0xE7 + 1
    script = [*one, 0, *one, stray, *one, *pipeline.encode("\ufffd")]
    assert Scripted(seven, script).generate("a", len(script)) == "oneone\ufffdone\ufffd"


def test_generate_advances_a_given_state_up_to_the_last_token(seven, pipeline):
    _, state = seven.forward([7, 8], None)
    plain = list(state)
    Scripted(seven, [40, 41, 42]).generate("a", 3, state=plain)
    expected, _ = seven.forward([7, 8, *pipeline.encode("a"), 40, 41, 42], None)
    assert_allclose(seven.forward([42], plain)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "settings", "reason"),
    [
        ("", {}, "prompt is empty"),
        ("a", {"chunk_len": 0}, "chunk_len"),
        ("a", {"token_ban": [65536]}, "token_ban"),
        ("a", {"token_stop": ["\n"]}, "token_stop"),
        ("a", {"temperature": -1}, "temperature"),
    ],
)
def test_bad_settings_are_refused_before_the_state_moves(seven, pipeline, prompt, settings, reason):
    _, state = seven.forward([7], None)
    before = copy.deepcopy(state)
    with pytest.raises(ValueError, match=reason):
        pipeline.generate(prompt, args=PIPELINE_ARGS(**settings), state=state)
    assert_array_equal(state[1], before[1])


def test_rows_that_cannot_be_sampled_and_other_vocabularies_are_refused(seven, pipeline):
    for row, reason in (([[1.0]], "one row"), ([-np.inf], "no token"), ([1, np.nan], "nan")):
        with pytest.raises(ValueError, match=reason):
            pipeline.sample_logits(row)
    with pytest.raises(ValueError, match="20B_tokenizer"):
        PIPELINE(seven, "20B_tokenizer.json")


def test_refine_context_strips_lines_and_drops_blank_ones(pipeline):
    assert pipeline.refine_context(" one \r\n\n\u3000two\n") == "\none\ntwo"
