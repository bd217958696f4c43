"""`AddonJinjaRenderer` beyond the recorded answers: its limits, and what it refuses."""

import concurrent.futures
import gc

import jinja2
import psutil
import pytest

from llamaaddon import AddonJinjaRenderer


def test_a_models_template_renders_as_in_jinja2(model):
    template = model.getMetadata()["tokenizer.chat_template"]
    renderer = AddonJinjaRenderer(template)
    chats = [{"messages": [{"role": "user", "content": f"{{{{ {n} }}}}"}]} for n in range(20)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(renderer.render, chats)) == list(map(jinja2.Template(template).render, chats))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "limit"),
        (
            "{% set n = namespace(s='ab') %}{% for i in range(40) %}{% set n.s = n.s + n.s %}{% endfor %}",
            "limit|alloc",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested"),
        ("{{ " + "(" * 200_000 + " }}", "crashed|deep|depth|limit"),
        ("x" * 500_001, "longer than the limit"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
    ids=["slow", "large", "recursive", "deep", "long", "raises"],
)
def test_a_template_that_runs_away_fails_alone(template, message):
    bystander = AddonJinjaRenderer("{{ 1 + 1 }}")
    with pytest.raises(ValueError, match=message):
        AddonJinjaRenderer(template).render()
    assert bystander.render() == "2"


def test_only_data_is_rendered():
    renderer, loop, deep = AddonJinjaRenderer("{{ a }}"), [], []
    loop.append(loop)
    for _ in range(100_000):
        deep = [deep]
    for items, error, message in [
        ([1], TypeError, "items must be a mapping"),
        ({"a": print}, TypeError, "not JSON serializable"),
        ({"a": float("nan")}, ValueError, "Out of range"),
        ({"a": 2**63}, ValueError, "64 bits"),
        ({"a": loop}, ValueError, "Circular"),
        ({"a": deep}, ValueError, "nested too deeply"),
        ({"a": "\ud800"}, ValueError, "surrogate"),
    ]:
        with pytest.raises(error, match=message):
            renderer.render(items)
    with pytest.raises(TypeError, match="template must be a str"):
        AddonJinjaRenderer(b"")
    assert renderer.render({"a": -(2**63)}) == str(-(2**63))


def test_renderers_share_a_process_which_ends_with_them():
    gc.collect()
    before = set(psutil.Process().children())
    renderers = [AddonJinjaRenderer(str(number)) for number in range(10)]
    [helper] = set(psutil.Process().children()) - before
    assert "".join(renderer.render() for renderer in renderers) == "0123456789"
    del renderers
    assert not helper.is_running()
