"""`jaxmm serve`: OpenAI's HTTP API over one engine."""
