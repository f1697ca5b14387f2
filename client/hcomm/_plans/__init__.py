"""Plans: collectives on fixed arrays, recorded once and replayed."""
