"""What a trace read from outside its arguments, and whether that still holds."""
