"""What the user asked for, from flags and cudasan.toml."""
