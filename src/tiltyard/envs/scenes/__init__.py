"""Small games in numpy that need no Unity."""
