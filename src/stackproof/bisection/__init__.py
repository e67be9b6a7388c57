"""Finding the component, and then the release, that changed a check."""
