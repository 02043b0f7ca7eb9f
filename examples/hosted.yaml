# Two hosted models, which take their key from OPENAI_API_KEY. compose.yaml has a service for each.
models:
  fast: {provider: openai, model: gpt-6-luna, concurrency: 32}
  strong: {provider: openai, model: gpt-6.2-sol}
routing:
  reference: strong
