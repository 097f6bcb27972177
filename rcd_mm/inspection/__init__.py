"""What lies behind a saved model's answers: nearest training photos, regions, and clusters of rejected photos."""
