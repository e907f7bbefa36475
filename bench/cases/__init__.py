"""What is timed: the operands and contenders of each row."""
