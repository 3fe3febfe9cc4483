"""The GPT: its configuration, weights, layers, loss, tokens and sampling."""
