"""From messages, texts and options to a request."""
