"""Records episodes, reads them back, and replays them."""
