"""Numbers and limits: how far an actual value may be from the reference's."""
