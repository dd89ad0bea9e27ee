"""What a rank's accelerator did."""
