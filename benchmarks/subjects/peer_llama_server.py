"""llama-server, as xllamacpp runs it, for any_server.py to send requests to."""

from peer_xllamacpp import Subject
from protocol import Message, serve


class Listening(Subject):
    def __init__(self, setup: Message) -> None:
        super().__init__(setup)
        self.hello["address"] = self._server.listening_address


if __name__ == "__main__":
    serve(Listening)
