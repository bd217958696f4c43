"""From a conversation to the tokens of its prompt, through a template that nobody has vouched for.

`conversation`, `images`, `snapshot`, `template`, `tokens` and `helpers` run in the caller's process. The
others run in a helper process, so they import only each other, `_formats.library`, the standard library and
jinja2.
"""

from llamaaddon.engine._input.chat.conversation import Conversation, Messages, checked_messages
from llamaaddon.engine._input.chat.jobs import Changes
from llamaaddon.engine._input.chat.template import Abilities, ChatTemplate, Rendered, load_template

__all__ = [
    "Abilities",
    "Changes",
    "ChatTemplate",
    "Conversation",
    "Messages",
    "Rendered",
    "checked_messages",
    "load_template",
]
