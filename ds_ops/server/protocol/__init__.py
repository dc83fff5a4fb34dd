"""OpenAI's requests and replies. Each endpoint has a `Reply`, which reads a body and writes its events or its JSON."""
