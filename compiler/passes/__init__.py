"""IR to IR: checks, optimisation, and legalising for a target."""
