"""All that touches Ray: start-up, placement, actors, and moving groups and weights between them."""
