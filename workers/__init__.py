"""What happens on a GPU node."""
