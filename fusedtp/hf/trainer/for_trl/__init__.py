"""What TRL's trainers need on a grid, beyond what every trainer does."""
