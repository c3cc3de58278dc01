"""`matinee learn`: the YAML and flags of mlagents-learn, translated onto PPO and SAC."""
