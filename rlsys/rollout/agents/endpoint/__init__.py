"""The HTTP server at which agents reach the policy, and OpenAI's two formats that it speaks."""
