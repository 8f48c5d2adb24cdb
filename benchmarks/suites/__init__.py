"""What each suite measures, and the targets that it is held to."""
