"""What the ranks did."""
