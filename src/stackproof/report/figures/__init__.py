"""The numbers of the summary: medians over launches, and their changes from the baseline."""
