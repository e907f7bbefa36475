"""What tests in several folders share. No test file imports another."""
