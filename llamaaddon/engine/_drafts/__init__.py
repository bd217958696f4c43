"""Speculation: guesses at the streams' next tokens, which one step then verifies together."""
