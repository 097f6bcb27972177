"""Opening and decoding images, and turning them into batches of pixels."""
