"""The published look-up-table method: HU by tissue, region and intensity, with no network."""
