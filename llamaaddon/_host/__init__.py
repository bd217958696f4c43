"""This machine: back ends, memory, libraries, RPC and files. Plain Python, with no call into llama.cpp."""
