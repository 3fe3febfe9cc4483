"""Sets up devices, processes and topology for every command."""
