"""The sentences and labels for what the judge found. Each goes into the summary, which every output lays out."""
