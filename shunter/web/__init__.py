"""The HTTP front door: OpenAI's API, the native one, metrics and the dashboard."""
