"""From a conversation to the tokens of its prompt, through a template that nobody has vouched for.

The entry point is `ChatTemplate.render`. It sends a `Conversation` to a helper process, which runs `jobs`.
Whatever that imports must not need the extension.
"""

from llamaaddon._chat.conversation import Conversation, Messages, checked_messages
from llamaaddon._chat.images import MOST_PIXELS, Image, WrongSize, check_size, is_pillows
from llamaaddon._chat.jobs import Changes
from llamaaddon._chat.plain_tools import CALL_TAG
from llamaaddon._chat.renderer import AddonJinjaRenderer
from llamaaddon._chat.template import Capabilities, ChatTemplate, Rendered, load_template

__all__ = [
    "CALL_TAG",
    "MOST_PIXELS",
    "AddonJinjaRenderer",
    "Capabilities",
    "Changes",
    "ChatTemplate",
    "Conversation",
    "Image",
    "Messages",
    "Rendered",
    "WrongSize",
    "check_size",
    "checked_messages",
    "is_pillows",
    "load_template",
]
