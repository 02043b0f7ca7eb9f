# Two hosted models, which take their key from OPENAI_API_KEY. compose.yaml has a service for each.
models:
  fast: {provider: openai, model: gpt-5-mini, concurrency: 32}
  strong: {provider: openai, model: gpt-5}
routing:
  reference: strong
