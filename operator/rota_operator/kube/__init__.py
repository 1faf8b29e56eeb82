"""The only code that talks to the API server. It moves plain JSON: the client's models cost four times as much."""
