"""A/B tests: assigning users to variants, recording their exposures, and the report."""
