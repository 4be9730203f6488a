"""The reference role: a frozen model's scores, for the divergence term."""
