"""Everything that uses Lightning: the module, the data module, the recipe and the callbacks."""
