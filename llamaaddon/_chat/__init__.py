"""From a conversation to the tokens of its prompt, through a template that nobody has vouched for.

The entry point is `ChatTemplate.render`. It sends a `Conversation` to a helper process, which runs `jobs`.
Whatever that imports must not need the extension.
"""

from llamaaddon._chat.conversation import Conversation, Messages, checked_messages
from llamaaddon._chat.helpers import Helpers, Limits
from llamaaddon._chat.images import MOST_PIXELS, Image, Unfit, check_size, is_pillows
from llamaaddon._chat.jobs import Changes, first_violation
from llamaaddon._chat.plain_tools import CALL_TAG
from llamaaddon._chat.preambles import with_reasoning
from llamaaddon._chat.renderer import AddonJinjaRenderer
from llamaaddon._chat.template import Capabilities, ChatTemplate, Rendered, load_template
from llamaaddon._chat.tokens import Tokenizer

__all__ = [
    "CALL_TAG",
    "MOST_PIXELS",
    "AddonJinjaRenderer",
    "Capabilities",
    "Changes",
    "ChatTemplate",
    "Conversation",
    "Helpers",
    "Image",
    "Limits",
    "Messages",
    "Rendered",
    "Tokenizer",
    "Unfit",
    "check_size",
    "checked_messages",
    "first_violation",
    "is_pillows",
    "load_template",
    "with_reasoning",
]
