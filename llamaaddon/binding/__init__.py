"""The addon's surface with its Promise members: the native classes, made awaitable."""
