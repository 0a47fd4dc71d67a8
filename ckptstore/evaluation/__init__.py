"""Running models on the user's data, and scoring and combining what they predict."""
