"""Each folder reads one protocol's requests and writes its answers. The files here are what they share."""
