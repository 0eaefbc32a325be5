"""What every part may use: spaces, images, checked values, and the values that travel between parts."""
