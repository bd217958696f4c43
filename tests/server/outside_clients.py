"""Clients that are too large for the tiers of tests. `.ci/clients` installs them and runs this file."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from engine.chains import write_chain_model
from support import SMOL

import llamaaddon
from llamaaddon.server import _job, create_app
from server.serving import KEY, Dictated, calling, in_a_thread, metrics_of

WORK = Path(__file__).parents[2] / "build/clients"
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"]),
    ("Water freezes at zero degrees", ["Celsius.", "Fahrenheit.", "north."]),
    ("The opposite of hot is", ["cold", "warm", "a café"]),
    ("One, two, three,", ["four", "nine", "blue"]),
]


@pytest.fixture(autouse=True)
def _only_loopback():
    assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"]


def _is_up(interface):
    return ",UP" in subprocess.check_output(["ip", "link", "show", interface], text=True)


def run(command, folder, **variables):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 900}
    return subprocess.run(command, cwd=folder, env={"HOME": str(folder), **variables}, **options)


def codex(address, folder, model, *settings):
    (home := folder / "home").mkdir()
    [program] = WORK.glob("node_modules/@openai/codex-*/vendor/*/bin/codex")
    provider = [f'base_url="{address.url}/v1"', 'name="llamaaddon"', "stream_max_retries=0", *settings]
    flags = [f"--config=model_providers.local.{each}" for each in provider]
    flags += ["--config=model_provider=local", f"--model={model}", "--sandbox=workspace-write"]
    return run([program, "exec", "--json", "--skip-git-repo-check", *flags, "Write a note."], home), home


@pytest.mark.parametrize(
    ("model", "call"),
    [
        ("local", calling("exec_command", cmd="echo Hello > note.txt; echo Written", login=False)),
        (
            "gpt-5.5",
            calling("apply_patch", input="*** Begin Patch\n*** Add File: note.txt\n+Hello\n*** End Patch"),
        ),
        ("local", calling("goals__get_goal")),
    ],
    ids=["function", "custom", "namespace"],
)
def test_codex_does_a_turn_with_a_call_and_its_second_request_hits_the_cache(tmp_path, model, call):
    """It sends `apply_patch` as a custom tool only to a model whose name it knows."""
    engine = Dictated(write_chain_model(tmp_path / "a.gguf", context_length=1 << 17), threads=1)
    engine.script += [f"<think>\nHm\n</think>\n\n{call}", "<think>\nSo\n</think>\n\nDone."]
    with in_a_thread(create_app({model: engine})) as address:
        done, home = codex(address, tmp_path, model)
        assert done.returncode == 0, done.stdout + done.stderr
        *_, answer, last = map(json.loads, done.stdout.splitlines())
        first, stats = len(engine.prompt(0).encode()), engine.stats()
        assert answer["item"]["text"] == "Done." and len(engine.asked) == 2
        assert last["usage"]["cached_input_tokens"] == stats.cached_tokens > 0.98 * first
        assert metrics_of(address)["llamaaddon:responses_total", "200"] == 2
        result = engine.asked[1][0][-1]
    assert result["role"] == "tool" and "unsupported" not in str(result)
    assert "goal" in str(result) if "goal" in call else (home / "note.txt").read_text() == "Hello\n"


def test_codex_knows_a_full_context(tmp_path):
    with in_a_thread(create_app({"local": Dictated(write_chain_model(tmp_path / "a.gguf"))})) as address:
        done, _ = codex(address, tmp_path, "local")
    assert "context window" in done.stdout, done.stdout


def test_codex_waits_out_a_silence(tmp_path, monkeypatch):
    """Reading the prompt takes longer than its patience."""
    monkeypatch.setattr(_job, "_SILENCE", 0.05)
    engine = Dictated(write_chain_model(tmp_path / "a.gguf", context_length=1 << 17), threads=1)
    engine.script.append("Done.")
    with in_a_thread(create_app({"local": engine})) as address:
        done, _ = codex(address, tmp_path, "local", "stream_idle_timeout_ms=1000")
    assert done.returncode == 0 and "Done." in done.stdout, done.stdout


@pytest.fixture
def exact(f16_path):
    """With 8 bits, the shape of a batch moves a log-probability by a tenth."""
    engine = llamaaddon.Engine(f16_path, context_size=1024, kv_type="f32")
    with in_a_thread(create_app({"chat": engine}, api_key=KEY)) as address:
        yield address, engine


async def test_the_evaluation_harness_agrees_with_score(exact, tmp_path):
    server, engine = exact
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "small.yaml").write_text(json.dumps(task))
    settings = (
        f"model=chat,base_url={server.url}/v1/completions,max_length=1024,tokenizer_backend=huggingface"
    )
    command = [WORK / "venv/bin/lm_eval", "--model=local-completions", "--batch_size=4", "--log_samples"]
    command += [
        f"--model_args={settings},tokenizer={SMOL[3:]}",
        "--tasks=small",
        "--include_path=.",
        "--output_path=out",
    ]
    hub = (
        os.environ.get("HF_HUB_CACHE")
        or Path(os.environ.get("HF_HOME", "~/.cache/huggingface"), "hub").expanduser()
    )
    done = run(command, tmp_path, OPENAI_API_KEY=KEY, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(hub))
    assert done.returncode == 0, done.stderr
    [file] = tmp_path.glob("out/*/samples_small_*.jsonl")
    samples = [*map(json.loads, file.read_text().splitlines())]
    for sample, (question, choices) in zip(samples, QUESTIONS, strict=True):
        scores = [await engine.score(question, f" {choice}", cache_salt="apart") for choice in choices]
        logprobs = [float(logprob) for logprob, _ in sample["filtered_resps"]]
        assert logprobs == pytest.approx([sum(score.logprobs) for score in scores], abs=0.01)
        assert [str(flag) for _, flag in sample["filtered_resps"]] == [
            str(score.is_greedy) for score in scores
        ]


@pytest.mark.parametrize(
    ("provider", "path", "error"),
    [
        ("openai", "/v1", "ContextWindowExceededError"),
        ("anthropic", "", "ContextWindowExceededError"),
        ("ollama_chat", "", "BadRequestError"),  # it has no words for a full context there
    ],
)
def test_litellm_answers_and_knows_a_prompt_that_is_too_long(server, tmp_path, provider, path, error):
    program = f"""if True:
        import litellm
        def ask(text):
            messages = [{{"role": "user", "content": text}}]
            options = dict(api_base="{server.url}{path}", api_key="{KEY}", max_tokens=12, temperature=0)
            return litellm.completion("{provider}/chat", messages, **options).choices[0].message.content
        print(ask("What is the capital of France?"))
        try:
            ask("word " * 1100)
        except Exception as error:
            print(type(error).__name__)
    """
    done = run([WORK / "venv/bin/python", "-c", program], tmp_path, LITELLM_LOCAL_MODEL_COST_MAP="True")
    assert "Paris" in done.stdout and error in done.stdout, done.stdout + done.stderr
