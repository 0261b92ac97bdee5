"""What works with any optimizer: building one from flags, wrapping torch's, and nested state."""
