"""From tokens to events and a result."""
