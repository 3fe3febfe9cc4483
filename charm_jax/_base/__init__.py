"""What all four packages stand on."""
