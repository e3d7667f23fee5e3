"""What several operator families have in common."""
