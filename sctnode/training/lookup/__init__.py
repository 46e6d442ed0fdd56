"""Making the atlas and the libraries of the look-up-table method."""
