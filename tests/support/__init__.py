"""Models, graph builders and checks that several test files share."""
