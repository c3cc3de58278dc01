"""Unity ML-Agents games and recordings."""
