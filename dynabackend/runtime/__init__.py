"""What runs at each call: guards, buffers and launches."""
