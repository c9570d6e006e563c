"""What a rank needs to work with the ranks of other nodes."""
