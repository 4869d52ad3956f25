"""`vlplat bench`: measuring any OpenAI-compatible server from outside."""
