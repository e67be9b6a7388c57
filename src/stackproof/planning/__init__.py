"""What a run is asked to do, what that costs, and how long each phase may take."""
