"""How models write reasoning and tool calls: reading those, and holding the output to them."""
