"""The processes of a tensor-parallel group: how they meet, and what they tell each other."""
