"""How a model writes reasoning and tool calls: llama.cpp's description of it, read and steered. No model."""
