"""The `agent` recipe: an agent on the official OpenAI client, which searches a directory."""
