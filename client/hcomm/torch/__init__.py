"""Everything of hcomm that needs torch."""
