# These models run on your machine and cost nothing. The prices are made up, in proportion to the
# models' sizes, so that the router has something to save.
models:
  small:
    provider: local
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    input_per_mtok: 0.135
    output_per_mtok: 0.135
  large:
    provider: local
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    input_per_mtok: 0.36
    output_per_mtok: 0.36
routing:
  reference: large
  quality: 0.8   # Sixty rows are too few to prove more.
