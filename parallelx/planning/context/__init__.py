"""The context axis: finds which modules mix positions."""
