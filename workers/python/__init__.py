"""What runs inside the tests' interpreter, and the GPU libraries that it knows."""
