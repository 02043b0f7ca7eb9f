"""The values that describe a task: its request, options, plan, prompt, outcome and result."""
