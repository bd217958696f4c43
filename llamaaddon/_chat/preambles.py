"""Jinja that goes before a template, and writes the calls or the reasoning that the template leaves out.

The two then count as one template: its markers are the model's tokens, and llama.cpp derives a parser for it.
"""

from __future__ import annotations

_JSON = """
{"name": {{ call.function.name | tojson }}, "arguments": {{ call.function.arguments | tojson }}}"""
_PYTHON = """
{{ call.function.name }}({% for key, value in call.function.arguments.items() -%}
    {{ '' if loop.first else ', ' }}{{ key }}={{ value | tojson }}
{%- endfor %})"""
# By what a template says when it lists the tools: the text before, between and after calls, and a call.
_LAYOUTS = {
    "<tool_call>": ("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", _JSON),  # SmolLM3
    "<|tool_call|>": ("<|tool_call|>[", ", ", "]", _JSON),  # Granite 3
    "List of tools: ": ("<|tool_call_start|>[", ", ", "]<|tool_call_end|>", _PYTHON),  # LFM2
}
_CALLS = """{{ message.content or '' }}{%- for call in message.tool_calls -%}
{{ BEFORE if loop.first else BETWEEN -}} CALL {%- endfor -%}{{ AFTER }}"""
_RESULT = "<tool_response>\n{{ message.content }}\n</tool_response>"
_REWRITING = """{%- set rewritten = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- if CONDITION -%}
        {%- set content -%} CONTENT {%- endset -%}
        {%- set other = {'role': message.role, 'content': content, 'tool_calls': message.tool_calls} -%}
        {%- set rewritten.messages = rewritten.messages + [other] -%}
    {%- else -%}
        {%- set rewritten.messages = rewritten.messages + [message] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = rewritten.messages %}
"""


def with_calls(source: str) -> str | None:
    """For a template that teaches its model a format for calls, and never writes one. Otherwise None."""
    layout = next((layout for sign, layout in _LAYOUTS.items() if sign in source), None)
    if layout is None or "tool_calls" in source:
        return None
    before, between, after, call = layout
    content = _filled(_CALLS, BEFORE=repr(before), BETWEEN=repr(between), AFTER=repr(after), CALL=call)
    preamble = _filled(
        _REWRITING, CONDITION="message.role == 'assistant' and message.tool_calls", CONTENT=content
    )
    if "<tool_call>" not in source:
        return preamble + source
    if "<tool_response>" not in source:  # without these tags, SmolLM3 takes a result for a question
        preamble += _filled(_REWRITING, CONDITION="message.role == 'tool'", CONTENT=_RESULT)
    if "<think>" in source and "reasoning_content" not in source:
        # If SmolLM3 sees a call with no thought before it, it writes the next one inside its thought.
        preamble = with_reasoning(preamble, "<think>", "</think>", gap="\n")
    return preamble + source


def with_reasoning(source: str, start: str, end: str, gap: str = "\n\n") -> str:
    """For a template that never writes its model's past reasoning. `gap` comes before the content."""
    content = f"{start}\n{{{{ message.reasoning_content }}}}\n{end}{gap}{{{{ message.content or '' }}}}"
    return _filled(_REWRITING, CONDITION="message.reasoning_content", CONTENT=content) + source


def _filled(jinja: str, **parts: str) -> str:
    """`str.format` would want each of Jinja's braces doubled."""
    for name, text in parts.items():
        jinja = jinja.replace(name, text)
    return jinja
