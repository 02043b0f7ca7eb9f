"""The operator's settings: the environment and `shunter.yaml`."""
