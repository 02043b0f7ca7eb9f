"""OpenAI's request and reply formats. Each request becomes the same fields, so nothing further in knows its API."""
