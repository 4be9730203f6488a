"""Episodes of several turns: agents, environments and tools."""
