"""The networks of the recipe, and their file format."""
