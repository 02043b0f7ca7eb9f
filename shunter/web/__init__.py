"""The HTTP server: OpenAI's API, the native API, metrics and the dashboard."""
