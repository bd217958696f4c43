"""The grammar class, with the kinds of grammar that are not GBNF."""

from llamaaddon._addon import AddonGrammar

__all__ = ["AddonGrammar"]
