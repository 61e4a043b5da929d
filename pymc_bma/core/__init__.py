"""What every part shares: errors, a fitted model, labels and draws, storage and display."""
