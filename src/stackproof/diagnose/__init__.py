"""Reading the evidence of a failure."""
